"""Internal. Each front end takes another library's graphs, and records them as Tensor operations."""
