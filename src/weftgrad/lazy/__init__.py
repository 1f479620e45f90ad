"""Internal. Lazy evaluation: records, storage, the plan cache and tracing. It knows no Tensor."""
