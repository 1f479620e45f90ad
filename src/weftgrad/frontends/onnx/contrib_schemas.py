"""Checks the nodes of onnxruntime's own operators, for which the onnx package has no schemas.

The signature of the operator's function stands in for one. Inputs that may be None are optional,
and the keyword-only parameters are the attributes, with their types and defaults.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators import OPERATORS

DOMAIN, NEWEST_OPSET = "com.microsoft", 1
# onnxruntime writes these into ONNX's own domain, even at opsets that do not have them.
_IN_DEFAULT_DOMAIN = "LayerNormalization", "SimplifiedLayerNormalization"
_KINDS = {  # Of AttributeProto, by annotation.
    "int": "INT",
    "float": "FLOAT",
    "str": "STRING",
    "Sequence[int]": "INTS",
    "Sequence[float]": "FLOATS",
}
_KINDS_READ_FROM_NODE = {
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), "INTS"),
    **dict.fromkeys(("activation_alpha", "activation_beta"), "FLOATS"),
    **dict.fromkeys(("ceil_mode", "input_forget"), "INT"),
    "activations": "STRINGS",
    "auto_pad": "STRING",
    "clip": "FLOAT",
}


def is_contrib(operator: str) -> bool:
    is_theirs = operator.startswith(f"{DOMAIN}.") or operator in _IN_DEFAULT_DOMAIN
    return is_theirs and operator in OPERATORS


def check(node: OnnxNode, given: Mapping[str, Any], fault: Callable[[str], Exception]) -> set[str]:
    """Raises for a malformed node, and gives what it uses that is unsupported."""
    ours = OPERATORS[node.operator]
    parameters = inspect.signature(ours.function.func).parameters.values()
    inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    attributes = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    attributes = [p for p in attributes if p.name not in ("node", "run")]
    if not node.outputs:
        raise fault(f"{node} cannot have 0 outputs")
    for i, formal in enumerate(inputs):
        if "None" not in formal.annotation and not any(node.inputs[i : i + 1]):
            raise fault(f"{node} lacks its input {formal.name}")
    for formal in attributes:
        if formal.default is formal.empty and formal.name not in given:
            raise fault(f"{node} lacks its attribute {formal.name!r}")

    kinds = {p.name: _KINDS[p.annotation.removesuffix(" | None")] for p in attributes}
    kinds |= {name: _KINDS_READ_FROM_NODE[name] for name in ours.reads}
    lacking = []
    for name, attribute in given.items():
        if name in ours.only:
            if (value := node.attributes[name]) != ours.only[name]:
                lacking.append(f"{name}={value!r:.40}")
        elif name not in kinds:
            lacking.append(name)
        elif attribute.type != getattr(attribute, kinds[name]):
            raise fault(f"{node} has an attribute {name!r} that does not fit its opset")
    for i, name in enumerate(node.inputs):
        if name and i in ours.refused_inputs:
            lacking.append(f"the input {ours.refused_inputs[i]}")
        elif name and i >= len(inputs) and not ours.is_variadic:
            lacking.append(f"{i + 1} inputs")
    wanted = [name for i, name in ours.refused_outputs.items() if any(node.outputs[i : i + 1])]
    lacking += [f"the output {name}" for name in wanted]
    return {f"{node.operator} with {what}" for what in lacking}
