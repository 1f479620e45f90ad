"""Internal. The process in which a GPU is tested on first use. `runtime/self_test.py` starts it."""
