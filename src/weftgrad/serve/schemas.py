"""Limits the time that a client's schema may take to compile.

Some short ones take minutes, and a thread cannot be stopped within llguidance. So a child process
compiles each new grammar first.
"""

from __future__ import annotations

import subprocess
import sys
from functools import lru_cache

from weftgrad.serve.errors import ApiError

COMPILE_SECONDS = 2
_TRIAL = """import sys, llguidance as g
grammar = sys.stdin.buffer.read().decode()
g.LLMatcher(g.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()"""


@lru_cache(64)
def try_in_child(grammar: str) -> None:
    command, given = (sys.executable, "-P", "-c", _TRIAL), grammar.encode()
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=COMPILE_SECONDS)
    except subprocess.TimeoutExpired:
        raise ApiError(400, f"the schema takes more than {COMPILE_SECONDS} s to compile") from None
    if done.returncode:
        raise ApiError(400, f"llguidance failed on the schema, with status {done.returncode}")
