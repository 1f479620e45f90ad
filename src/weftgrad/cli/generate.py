"""The commands `generate` and `chat`. Text goes to stdout, and all else to stderr."""

from __future__ import annotations

import argparse
import io
import json
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from weftgrad import llm
from weftgrad.llm import GenerationError
from weftgrad.llm.generation import Piece
from weftgrad.llm.hub import json_of
from weftgrad.llm.model import DEFAULT_LENGTH
from weftgrad.llm.options import Options

_CALL_ID = "call00001"  # One call is open at a time.


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name, a folder, or a GGUF file")
    add("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    add("--context", type=int, help="the most tokens to hold; default: the model's, up to 4096")
    add("--mmap", action="store_true", help="map the weights' file, which must then not change")
    add("--exact", action="store_true", help="with quantised weights, keep activations as floats")
    add("--ignore", action="append", default=[], metavar="KEY", help="pass over a key of its files")


def _add_shared(parser: argparse.ArgumentParser, length: int | None) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--temperature", type=float, help="0 takes the likeliest token; default: the model's")
    add("--top-k", type=int, help="draw only from so many of the likeliest tokens")
    add("--top-p", type=float, help="draw only from the likeliest that add up to this")
    add("--min-p", type=float, help="draw only from those with this share of the likeliest's odds")
    add("--repetition-penalty", type=float, help="1 is none; default: the model's")
    add("--presence-penalty", type=float, help="taken from the logit of a token that has come up")
    add("--frequency-penalty", type=float, help="the same, for each time that it has")
    add("--seed", type=int, help="makes the draws repeat")
    add("--max-tokens", type=int, default=length, help=f"default: {length or DEFAULT_LENGTH}")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--logprobs", type=int, metavar="N", help="list each token's, and N others', on stderr")
    add("--json-schema", type=Path, metavar="FILE", help="write JSON that fits this schema")


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, None)
    parser.add_argument("prompt", help="the text to continue")


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, 4 * DEFAULT_LENGTH)
    add = parser.add_argument
    add("--system", help="the system message")
    add("--tools", type=Path, metavar="FILE", help="a JSON list; you type in each call's result")
    add("--tool-choice", default="auto", choices=("auto", "required", "none"))
    add(
        "--switch",
        type=_switch,
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="one of the chat template's own, such as enable_thinking=false",
    )


def _switch(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not like enable_thinking=false") from None


def _options(arguments: argparse.Namespace) -> Options:
    given = {x.name: getattr(arguments, x.name, None) for x in fields(Options)}
    if arguments.json_schema:
        schema = {"schema": json_of(arguments.json_schema)}
        given["response_format"] = {"type": "json_schema", "json_schema": schema}
    return Options.of(given)


def load_model(arguments: argparse.Namespace, cache: int | None = None) -> llm.LanguageModel:
    given = {name: getattr(arguments, name) for name in ("mmap", "ignore", "exact")}
    return llm.load(arguments.model, arguments.dtype, arguments.context, cache=cache, **given)


def _write(model: llm.LanguageModel, pieces: Iterator[Piece]) -> llm.Reply:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # For a terminal that lacks some character.
    for piece in pieces:
        print(piece.text, end="", flush=True)
    print(flush=True)
    report = model.report
    for call in report.tool_calls:
        print(json.dumps(call._asdict(), ensure_ascii=False), flush=True)
    for logprob in report.logprobs:
        ranked = (f"{x.text!r} {x.logprob:.3f}" for x in (logprob, *logprob.alternatives))
        print(*ranked, sep="  ", file=sys.stderr)
    facts = [f"{report.tokens} tokens"]
    if report.tokens:
        facts.append(f"the first after {report.first_seconds:.2f} s")
    if report.tokens > 1:
        facts.append(f"then {(report.tokens - 1) / report.later_seconds:.1f} tokens/s")
    cut = {"max_tokens": "; stopped by --max-tokens", "context": "; the context is full"}
    print(f"[{', '.join(facts)}{cut.get(report.reason, '')}]", file=sys.stderr)
    return report


def generate(arguments: argparse.Namespace) -> None:
    options = _options(arguments)  # Before a download.
    model = load_model(arguments)
    _write(model, model._pieces(model._generation(arguments.prompt, options)))


def chat(arguments: argparse.Namespace) -> None:
    """A line of stdin is a message, or after a tool call its result.

    The earliest turns are forgotten when the context fills.
    """
    options, tools = _options(arguments), arguments.tools and json_of(arguments.tools)
    model, switches = load_model(arguments), dict(arguments.switch)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    toolbox = model._engine.toolbox(tools, arguments.tool_choice, is_parallel=False)

    def prompt_of(turns: list[dict[str, Any]]) -> list[int]:
        return model._engine.chat_prompt(system + turns, tools, switches)

    prompt_of([{"role": "user", "content": "?"}])  # Fails before anything is typed.
    turns: list[dict[str, Any]] = []
    while (line := _next_line()) is not None:
        if not line.strip():
            continue
        is_result = bool(turns) and "tool_calls" in turns[-1]
        role = {"role": "tool", "tool_call_id": _CALL_ID} if is_result else {"role": "user"}
        kept = [*turns, role | {"content": line}]
        room = model.context - min(arguments.max_tokens, model.context // 4)
        try:
            while len(prompt := prompt_of(kept)) > room and (later := _after_first_turn(kept)):
                kept = later
            reply = _write(model, model._pieces(model._generation(prompt, options, toolbox)))
        except GenerationError as error:
            if not sys.stdin.isatty():
                raise
            print(f"weftgrad: {error}", file=sys.stderr)  # The conversation so far is not lost.
            continue
        if len(kept) <= len(turns):
            print("[the earliest turns no longer fit, and were left out]", file=sys.stderr)
        turns = [*kept, {"role": "assistant", "content": reply.text}]
        for call in reply.tool_calls:
            turns[-1]["tool_calls"] = [
                {"id": _CALL_ID, "type": "function", "function": call._asdict()}
            ]


def _after_first_turn(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return next((turns[i:] for i in range(1, len(turns)) if turns[i]["role"] == "user"), [])


def _next_line() -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    try:
        line = sys.stdin.readline()
    except UnicodeDecodeError as error:
        raise GenerationError(f"the input is not {error.encoding} text") from None
    return line.rstrip("\r\n").removeprefix("\ufeff") if line else None
