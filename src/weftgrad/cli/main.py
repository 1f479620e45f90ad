"""Parses the command line, and turns an error in the user's set-up into one line."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from weftgrad.cli import demo, devices, export, generate, lift, run, serve, watch
from weftgrad.errors import WeftgradError
from weftgrad.runtime.device import Device
from weftgrad.support import settings, system


def train_digits(_: argparse.Namespace) -> None:
    print(f"device: {Device.DEFAULT} ({Device[Device.DEFAULT].describe()})", flush=True)
    demo.main()


COMMANDS = (
    ("demo", train_digits, None, "train a small network on handwritten digits"),
    ("devices", devices.main, devices.add_arguments, "list the devices, or test the GPUs"),
    ("generate", generate.generate, generate.add_generate_arguments, "continue a text"),
    ("chat", generate.chat, generate.add_chat_arguments, "talk with a language model"),
    ("serve", serve.main, serve.add_arguments, "serve a language model with OpenAI's API"),
    ("run", run.main, run.add_arguments, "run an ONNX model on arrays in .npy files"),
    ("export", export.main, export.add_arguments, "write an ONNX model as a native library"),
    ("viz", watch.viz, watch.add_viz_arguments, "run a script, and write a page of its kernels"),
    ("profile", watch.profile, watch.add_profile_arguments, "run a script, and time its kernels"),
    ("lift", lift.main, lift.add_arguments, "lift the machine code of an AMD GPU to this CPU"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    if not settings.getenv("PYTHONIOENCODING", ""):
        system.use_utf8_streams()
    parser = argparse.ArgumentParser(prog="weftgrad", description="Tensors on generated kernels.")
    parser.add_argument("--version", action="version", version=devices.installed_version())
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, action, add_arguments, summary in COMMANDS:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        if add_arguments:
            add_arguments(command)
    try:
        try:
            options = parser.parse_args(arguments)
            return options.action(options) or 0
        finally:  # Or a broken pipe would show only as Python exits, past these handlers.
            with suppress(AttributeError, ValueError):  # There is none, or a script has closed it.
                sys.stdout.flush()
    except (WeftgradError, OSError, MemoryError) as error:
        if isinstance(error, OSError) and system.is_broken_pipe(error):  # As after `| head`.
            with suppress(AttributeError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        print(f"weftgrad: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
