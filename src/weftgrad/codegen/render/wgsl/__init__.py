"""Kernel IR to WGSL, the language of WebGPU's shaders. Start with `kernel.py`."""

from weftgrad.codegen.render.wgsl.kernel import Dialect, render

__all__ = ["Dialect", "render"]
