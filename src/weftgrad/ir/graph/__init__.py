"""Internal. The tensor primitives and their shape rules. Elementwise ones are in `ir/expr.py`."""
