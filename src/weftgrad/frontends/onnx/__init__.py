"""Internal. Runs ONNX models; `nn.onnx` has the public names.

A file goes through `wire`, `weights` and `loading` to become a `graph`. The `interpreter` walks
that, and gives each node to `folding` or to one of the `operators`. `replay` compiles the result.
"""
