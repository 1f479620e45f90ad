"""Renders kernel IR in the C family: `kernel.py` for CUDA, and `opencl.py` for OpenCL."""
