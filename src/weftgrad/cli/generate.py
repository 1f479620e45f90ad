"""The commands `generate` and `chat`. Text goes to stdout, and all else to stderr."""

from __future__ import annotations

import argparse
import io
import sys

from weftgrad import llm
from weftgrad.llm.model import DEFAULT_LENGTH, Prompt
from weftgrad.llm.sampling import GenerationError, Sampler

_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"


def _add_shared(parser: argparse.ArgumentParser, length: int | None) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name, a folder, or a GGUF file")
    add("--temperature", type=float, help="0 takes the likeliest token; default: the model's")
    add("--top-k", type=int, help="draw only from so many of the likeliest tokens")
    add("--top-p", type=float, help="draw only from the likeliest that add up to this")
    add("--min-p", type=float, help="draw only from those with this share of the likeliest's odds")
    add("--repetition-penalty", type=float, help="1 is none; default: the model's")
    add("--seed", type=int, help="makes the draws repeat")
    add("--max-tokens", type=int, default=length, help=f"default: {length or DEFAULT_LENGTH}")
    add("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    add("--context", type=int, help="the most tokens to hold; default: the model's, up to 4096")
    add("--mmap", action="store_true", help="map the weights' file, which must then not change")
    add("--exact", action="store_true", help="with quantised weights, keep activations as floats")
    add("--ignore", action="append", default=[], metavar="KEY", help="pass over a key of its files")


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, None)
    parser.add_argument("prompt", help="the text to continue")


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, 4 * DEFAULT_LENGTH)
    parser.add_argument("--system", help="the system message")


def _load(options: argparse.Namespace) -> llm.LanguageModel:
    Sampler(**{name: getattr(options, name) for name in _SAMPLING})  # Before a download.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # For a terminal that lacks some character.
    return llm.load(
        options.model,
        options.dtype,
        options.context,
        mmap=options.mmap,
        ignore=options.ignore,
        exact=options.exact,
    )


def _write(model: llm.LanguageModel, prompt: Prompt, options: argparse.Namespace) -> str:
    names = "max_tokens", *_SAMPLING
    written = []
    for piece in model.stream(prompt, **{name: getattr(options, name) for name in names}):
        print(piece, end="", flush=True)
        written.append(piece)
    print(flush=True)
    report = model.report
    facts = [f"{report.tokens} tokens"]
    if report.tokens:
        facts.append(f"the first after {report.first_seconds:.2f} s")
    if report.tokens > 1:
        facts.append(f"then {(report.tokens - 1) / report.later_seconds:.1f} tokens/s")
    cut = {"max_tokens": "; stopped by --max-tokens", "context": "; the context is full"}
    print(f"[{', '.join(facts)}{cut.get(report.reason, '')}]", file=sys.stderr)
    return "".join(written)


def generate(options: argparse.Namespace) -> None:
    _write(_load(options), options.prompt, options)


def chat(options: argparse.Namespace) -> None:
    """A line of stdin is a message. The earliest turns are forgotten when the context fills."""
    model = _load(options)
    system = [{"role": "system", "content": options.system}] if options.system else []
    model.chat_prompt(
        [*system, {"role": "user", "content": "?"}]
    )  # Fails before anything is typed.
    turns: list[dict[str, str]] = []
    while (line := _next_line()) is not None:
        if not line.strip():
            continue
        kept = [*turns, {"role": "user", "content": line}]
        room = model.context - min(options.max_tokens, model.context // 4)
        try:
            while len(prompt := model.chat_prompt(system + kept)) > room and len(kept) > 1:
                del kept[:2]
            reply = _write(model, prompt, options)
        except GenerationError as error:
            if not sys.stdin.isatty():
                raise
            print(f"weftgrad: {error}", file=sys.stderr)  # The conversation so far is not lost.
            continue
        if len(kept) <= len(turns):
            print("[the earliest turns no longer fit, and were left out]", file=sys.stderr)
        turns = [*kept, {"role": "assistant", "content": reply}]


def _next_line() -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    try:
        line = sys.stdin.readline()
    except UnicodeDecodeError as error:
        raise GenerationError(f"the input is not {error.encoding} text") from None
    return line.rstrip("\r\n").removeprefix("\ufeff") if line else None
