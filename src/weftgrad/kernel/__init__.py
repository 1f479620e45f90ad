"""Internal. Builds kernels: the builder, vector maths, kernel passes and templates."""
