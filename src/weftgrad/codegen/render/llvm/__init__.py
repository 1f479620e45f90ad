"""Renders kernel IR as LLVM IR: `cpu.py` for processors, and `amdgpu.py` for AMD GPUs."""
