"""Internal. Functions of whole programs: gradients, batching, control flow and the JIT."""
