"""`weftgrad viz` and `weftgrad profile`: run a script, and show what it compiled and ran."""

from __future__ import annotations

import argparse
import json
import os
from functools import partial

from weftgrad.support.atomic import replacing
from weftgrad.support.extras import require


def _add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", help="a Python program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to it")


def add_viz_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE.html", help="by default weftgrad-viz.html")
    _add_script(parser)


def add_profile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE.json", help="also write a Chrome trace")
    parser.add_argument("--top", type=int, default=20, metavar="N", help="kernels to list")
    _add_script(parser)


def viz(options: argparse.Namespace) -> int:
    from weftgrad.viz import scripts  # The other commands need not wait for it.

    require("pygraphviz", "viz")
    scripts.check_script(options.script)
    output, title = options.output or scripts.DEFAULT_PAGE, os.path.basename(options.script)
    path, recording = scripts.destination(output, {options.script: "the script"}), scripts.start()
    finish = partial(scripts.finish_page, recording, title, path)
    return scripts.run(options.script, options.arguments, finish)


def profile(options: argparse.Namespace) -> int:
    from weftgrad.viz import scripts
    from weftgrad.viz.profile import chrome_trace, report

    scripts.check_script(options.script)
    path = options.output and scripts.destination(options.output, {options.script: "the script"})
    recording = scripts.start()

    def finish() -> None:
        recording.finish()
        try:
            if path:  # First, since printing fails once a reader such as `head` has gone.
                with replacing(path) as unfinished:
                    unfinished.write_text(json.dumps(chrome_trace(recording)))
        finally:
            print(f"\n{report(recording, max(options.top, 0))}")
        if path:
            count = recording.timing.events_left_out
            print(f"\nwrote {path}" + f", without the last {count:,} runs" * bool(count))

    return scripts.run(options.script, options.arguments, finish)
