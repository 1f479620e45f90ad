"""Internal. From a fused loop nest to source text: templates, kernel passes and renderers.

    Nest -> templates/ -> Kernel -> passes.py -> Kernel -> render/ -> LLVM IR, C or WGSL

`nest.py` defines the input. Templates write kernels with `builder.py` and `loops.py`.
"""
