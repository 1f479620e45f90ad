"""Internal. Runs ONNX models; `nn.onnx` has the public names."""
