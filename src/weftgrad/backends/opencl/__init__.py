"""The back end for OpenCL 1.2 and later, through pyopencl.

`device` opens one, and `facts` turns what it reports into a Target. `compiler` builds the source
that `codegen/render/c/opencl.py` gives, `memory` keeps buffers and textures, and `queue` launches
kernels.
"""

from __future__ import annotations

from importlib.util import find_spec

from weftgrad.runtime.backend import AbsentError, Backend


def open_backend(index: int) -> Backend:
    if find_spec("pyopencl") is None:
        raise AbsentError("CL needs pyopencl: `pip install 'weftgrad[opencl]'`")
    from weftgrad.backends.opencl.backend import OpenClBackend

    return OpenClBackend(index)
