"""Language models. Public are the names here, and `gguf.gguf_load`."""

from weftgrad.llm.generation import Logprob, Reply
from weftgrad.llm.model import LanguageModel, load
from weftgrad.llm.options import GenerationError
from weftgrad.llm.tools import ToolCall

__all__ = ["GenerationError", "LanguageModel", "Logprob", "Reply", "ToolCall", "load"]
