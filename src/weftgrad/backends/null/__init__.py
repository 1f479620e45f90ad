"""The device NULL. It schedules and counts like a GPU, but has no memory and computes nothing."""

from weftgrad.backends.null.backend import NullBackend as open_backend  # noqa: N813

__all__ = ["open_backend"]
