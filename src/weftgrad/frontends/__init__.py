"""Internal. Each front end records another library's graphs as Tensor operations."""
