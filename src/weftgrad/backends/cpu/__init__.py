"""The CPU back end: LLVM in process, and a native pool of worker threads."""

from weftgrad.backends.cpu.backend import CpuBackend as open_backend  # noqa: N813

__all__ = ["open_backend"]
