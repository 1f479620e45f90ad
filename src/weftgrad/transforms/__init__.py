"""Internal. Functions of whole programs: gradients and the JIT."""
