"""tinygrad's path to the GGUF reader."""

from weftgrad.formats.gguf import gguf_load

__all__ = ["gguf_load"]
