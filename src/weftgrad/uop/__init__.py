"""The module path under which tinygrad programs import `UOp`."""
