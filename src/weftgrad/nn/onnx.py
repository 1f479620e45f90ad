"""Runs ONNX models. Loading one needs the extra `models`."""

from weftgrad.onnx.graph import ValueSpec
from weftgrad.onnx.runner import OnnxRunner

__all__ = ["OnnxRunner", "ValueSpec"]
