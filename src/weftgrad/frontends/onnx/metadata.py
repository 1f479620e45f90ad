"""What a model's file says about the model, besides its graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelMetadata:
    """The descriptive fields of a model's file. Those that it leaves out are empty or 0."""

    producer_name: str
    producer_version: str
    graph_name: str
    domain: str
    description: str
    version: int
    opsets: Mapping[str, int]  # By domain. ONNX's own is "".
    properties: Mapping[str, str]  # The file's `metadata_props`, such as labels or a sample rate.


def metadata_of(model: Any, opsets: Mapping[str, int]) -> ModelMetadata:
    return ModelMetadata(
        producer_name=_text(model.producer_name),
        producer_version=_text(model.producer_version),
        graph_name=_text(model.graph.name),
        domain=_text(model.domain),
        description=_text(model.doc_string),
        version=model.model_version,
        opsets=dict(opsets),
        properties={_text(entry.key): _text(entry.value) for entry in model.metadata_props},
    )


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
