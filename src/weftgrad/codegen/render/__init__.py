"""Internal. Renderers take a lowered kernel and give source text.

    llvm/   CPUs and AMD GPUs
    c/      CUDA and OpenCL
    wgsl/   WebGPU

They choose no loops or tiles. `entry.py`, `lanes.py` and `braces.py` hold what they share.
"""
