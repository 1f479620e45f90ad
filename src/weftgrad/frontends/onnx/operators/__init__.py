"""ONNX's operators in tensor operations, a topic to a file. `table` says how one is written."""

import importlib

from weftgrad.frontends.onnx.operators.table import OPERATORS

_TOPICS = (
    *("control", "detection", "elementwise", "indexing", "layers", "quantization", "recurrent"),
    *("reductions", "resampling", "sequences", "shapes", "signals", "windows"),
    *("contrib.attention", "contrib.blocks", "contrib.decoders", "contrib.fused"),
    *("contrib.norms", "contrib.qlinear"),
)
for _topic in _TOPICS:
    importlib.import_module(f"{__name__}.{_topic}")

__all__ = ["OPERATORS"]
