"""Internal. Runs ONNX models; `nn.onnx` has the public names.

A file goes through `wire`, `weights` and `loading` to become a `graph`. The `interpreter` walks
that, and gives each node to `folding` or to one of the `operators`. `replay` compiles the result.
`contrib_schemas` checks onnxruntime's own operators, and `subbyte` has the types of 2 and 4 bits.
"""
