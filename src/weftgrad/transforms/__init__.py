"""Internal. Functions of whole programs: gradients, batching and the JIT."""
