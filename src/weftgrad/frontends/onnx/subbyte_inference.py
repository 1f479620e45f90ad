"""Type inference for values of 2 and 4 bits, as a graph is loaded.

At run time an int4 looks like an int8, so a node that must tell them apart is told here. Any node
that would compute in the wider dtype is refused.
"""

from __future__ import annotations

from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.subbyte import SUB_BYTE_TYPES, SubByteType

_QUANTIZERS = "QuantizeLinear", "com.microsoft.QuantizeLinear"
# The attribute in which an operator may name such a type for its output.
OUTPUT_TYPE_ATTRIBUTES = {"Cast": "to", **dict.fromkeys(_QUANTIZERS, "output_dtype")}
# The input whose type an operator's output has.
_OUTPUT_LIKE = {
    **dict.fromkeys(("Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice"), 0),
    **dict.fromkeys(("Squeeze", "Transpose", "Unsqueeze"), 0),
    **dict.fromkeys(_QUANTIZERS, 2),
    "CastLike": 1,
}
_READERS = {
    *_OUTPUT_LIKE,
    *("Cast", "DequantizeLinear", "Shape", "Size"),
    *("com.microsoft.DequantizeLinear", "com.microsoft.GatherBlockQuantized"),
}


def infer(node: OnnxNode, types: dict[str, SubByteType]) -> set[str]:
    """Fills in the node's types, and adds its output's to `types`. Gives what is unsupported."""
    inputs = {i: types[name] for i, name in enumerate(node.inputs) if name in types}
    output = inputs.get(_OUTPUT_LIKE.get(node.operator, -1))
    if name := OUTPUT_TYPE_ATTRIBUTES.get(node.operator):
        output = SUB_BYTE_TYPES.get(node.attributes.get(name, 0), output)
    node.sub_byte_inputs, node.sub_byte_output = inputs, output or node.sub_byte_output
    if node.sub_byte_output and node.outputs:
        types[node.outputs[0]] = node.sub_byte_output
    if node.operator in _READERS:
        return set()
    return {f"{node.operator} of {type_.name}" for type_ in inputs.values()}
