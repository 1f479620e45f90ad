"""Runs ONNX models. Loading one needs the extra `models`."""

from weftgrad.frontends.onnx.graph import ValueSpec
from weftgrad.frontends.onnx.metadata import ModelMetadata
from weftgrad.frontends.onnx.runner import OnnxRunner

__all__ = ["ModelMetadata", "OnnxRunner", "OnnxValue", "ValueSpec"]

OnnxValue = ValueSpec  # tinygrad's name for it.
