"""Parses the command line, and turns an error in the user's set-up into one line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from weftgrad.cli import demo
from weftgrad.errors import WeftgradError
from weftgrad.runtime.device import Device


def train_digits() -> None:
    print(f"device: {Device.DEFAULT} ({Device[Device.DEFAULT].describe()})", flush=True)
    demo.main()


def list_devices() -> None:
    for name, usable, detail in Device.survey():
        print(f"{name:8}{'usable' if usable else 'not usable':12}{detail}")


def installed_version() -> str:
    try:
        return version("weftgrad")
    except PackageNotFoundError:
        return "not installed: run from its source"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="weftgrad", description="Tensors on generated kernels.")
    parser.add_argument("--version", action="version", version=installed_version())
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, run, summary in (
        ("demo", train_digits, "train a small network on handwritten digits"),
        ("devices", list_devices, "list the devices that are usable, and why the rest are not"),
    ):
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
    try:
        parser.parse_args(arguments).run()
    except WeftgradError as error:
        print(f"weftgrad: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
