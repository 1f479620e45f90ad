"""Language models. Public are the names here, and `gguf.gguf_load`."""

from weftgrad.llm.model import LanguageModel, load

__all__ = ["LanguageModel", "load"]
