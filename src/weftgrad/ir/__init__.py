"""Internal. The data that every stage shares: dtypes, nodes, indices, kernels, targets, plans."""
