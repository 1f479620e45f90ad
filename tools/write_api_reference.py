"""Writes docs/api.md from the signatures and docstrings of the public modules."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weftgrad import Tensor
from weftgrad.ir.node import Node

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = (
    "fft", "linalg", "nn", "nn.optim", "nn.schedules", "nn.state", "nn.datasets", "nn.onnx", "llm",
    "llm.gguf", "kernel", "amd", "distributed", "helpers", "errors",
)  # fmt: skip
# What only weftgrad makes or calls.
NOT_CONSTRUCTED = {"Array", "Builder", "Kernel", "LanguageModel", "Local", "Module", "UOp", "Value"}
INTERNAL_MEMBERS = {"defaults", "field_names", "infer", "open", "rank", "watches_plateau"}
HEADINGS = {"Base": "Attributes", "Ctc": "CTC"}
OPENING = """# API reference

All that is public, and will keep working. `python tools/write_api_reference.py` makes this page
from the docstrings. What has no description does as in tinygrad, or failing that as in PyTorch,
but for [the differences](differences.md). `weftgrad.dtype`, `device`, `uop.ops` and `engine.jit`
repeat names under tinygrad's paths.
"""


class _Shown:
    """A default whose `repr` would be long, or differ between runs."""

    def __init__(self, value: Any) -> None:
        is_plain = value is None or isinstance(value, int | float | str | tuple)
        self.text = repr(value) if is_plain else getattr(value, "name", "...")

    def __repr__(self) -> str:
        return self.text


def is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("weftgrad")


def is_code(thing: Any) -> bool:
    return is_ours(thing) and (inspect.isroutine(thing) or isinstance(thing, type))


def signature(name: str, thing: Any) -> str:
    """Without annotations, which would drown it."""
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    if is_error or name in NOT_CONSTRUCTED or not is_code(thing):
        return name
    if issubclass(thing if isinstance(thing, type) else object, Node):
        return f"{name}({', '.join(thing.field_names)})"
    is_built = isinstance(thing, type) and "__init__" in vars(thing)  # `__new__` may take anything.
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _Shown(p.default)
        )
        for p in inspect.signature(thing.__init__ if is_built else thing).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def description(thing: Any) -> str:
    is_described = is_code(thing) or isinstance(thing, property)
    text = " ".join((thing.__doc__ or "").split()) if is_described else ""
    return "" if re.match(r"\w+\(\w+[:,]", text) else text  # A dataclass makes one up.


def entries(things: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """A list item for each one that is described, and one for all the rest."""
    names: dict[int, list[str]] = {}
    for name, thing in things.items():
        is_shared = inspect.isfunction(thing) or isinstance(thing, type)
        names.setdefault(id(thing if is_shared else name), []).append(name)
    bare = []
    for first, *aliases in names.values():
        shown = f"`{prefix}{signature(first, things[first])}`"
        shown += "".join(f" or `{alias}`" for alias in aliases)
        if text := description(things[first]):
            yield f"- {shown}: {text}"
        else:
            bare.append(shown)
    if bare:
        yield f"- {', '.join(bare)}"


def members(kind: type, of: type | None = None) -> dict[str, Any]:
    """Those that `kind` itself defines, as `of` has them, but for overrides that say nothing."""
    names = [
        name
        for name, member in vars(kind).items()
        if (name[0] != "_" or name == "__call__") and name not in INTERNAL_MEMBERS
        if of or description(member) or not hasattr(kind.__mro__[1], name) or name == "__call__"
    ]
    found = {name: inspect.getattr_static(of or kind, name) for name in names}
    bound = classmethod | staticmethod
    return {n: getattr(of or kind, n) if isinstance(x, bound) else x for n, x in found.items()}


def module_section(name: str) -> Iterator[str]:
    module = importlib.import_module(name)
    public = getattr(module, "__all__", None) or [n for n in vars(module) if n[0] != "_"]
    things = {n: x for n in public if not inspect.ismodule(x := getattr(module, n))}
    things.pop("Tensor", None)
    yield from (f"## `{name}`", "")
    simple = {}
    for title, thing in things.items():
        kind = thing if isinstance(thing, type) else type(thing)
        is_setting = kind.__module__ == "weftgrad.support.settings" and kind is not thing
        own = members(kind) if is_ours(kind) and not is_setting else {}
        if not own or title != getattr(thing, "__name__", title):  # The latter is an alias.
            simple[title] = thing
            continue
        text = description(kind)
        yield f"- `{signature(title, thing)}`{': ' * bool(text)}{text}"
        yield from (f"  {line}" for line in entries(own, "."))
    yield from (*entries(simple), "")


def tensor_section() -> Iterator[str]:
    """A heading for each of Tensor's bases that has public members, named after its file."""
    yield from ("## `Tensor`", "", *entries({"Tensor": Tensor} | members(Tensor, of=Tensor)), "")
    for kind in Tensor.__bases__:
        topic = kind.__module__.rpartition(".")[2].replace("_", " ").capitalize()
        if own := members(kind, of=Tensor):
            yield from (f"### {HEADINGS.get(topic, topic)}", "", *entries(own), "")


def reference() -> str:
    lines = [OPENING, *module_section("weftgrad"), *tensor_section()]
    for name in MODULES:
        lines += module_section(f"weftgrad.{name}")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference())
