"""The operators of `com.microsoft`, which onnxruntime's optimisers and quantisers write."""
