"""The command `serve`."""

from __future__ import annotations

import argparse
import os

from weftgrad.cli.generate import add_model_arguments, load_model
from weftgrad.errors import SettingError
from weftgrad.llm.scheduler import MOST_SEQUENCES
from weftgrad.support.extras import optional
from weftgrad.support.settings import getenv

KEY_VARIABLE = "WEFTGRAD_API_KEY"
DEFAULT_BATCH, DEFAULT_QUEUE = 32, 96


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but the loopback needs a key; default: 127.0.0.1")
    add("--port", type=int, default=8000, help="0 takes a free one; default: 8000")
    add("--api-key", default=getenv(KEY_VARIABLE, None), help=f"default: ${KEY_VARIABLE}, or none")
    add("--allow-host", action="append", default=[], metavar="NAME", help="answer to this Host too")
    add("--name", help="what clients call the model; default: its own name")
    add(
        "--batch",
        type=int,
        default=DEFAULT_BATCH,
        help=f"sequences at once; default: {DEFAULT_BATCH}",
    )
    add(
        "--queue",
        type=int,
        default=DEFAULT_QUEUE,
        help=f"requests beyond; default: {DEFAULT_QUEUE}",
    )
    add("--cache", type=int, help="tokens in the KV cache; default: 4 contexts, or 2 GiB if less")


def main(options: argparse.Namespace) -> None:
    if not 1 <= options.batch <= MOST_SEQUENCES or options.queue < 0:
        raise SettingError(f"--batch is from 1 to {MOST_SEQUENCES}, and --queue is 0 or more")
    server = optional("weftgrad.serve.server", "serve")
    with server.bound_socket(options.host, options.port, options.api_key) as listener:
        engine, given = load_model(options, options.cache)._engine, options.model
        # Clients see the name, in errors too, and need not learn where the files are.
        own = os.path.basename(os.path.abspath(given)) if os.path.exists(given) else given
        engine.checkpoint.name = name = options.name or own
        engine.scheduler.most_sequences = options.batch
        engine.start()
        service = server.Service(engine, [name, given], options.batch + options.queue)
        server.serve(service, listener, options.api_key, options.allow_host)
