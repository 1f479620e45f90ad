"""Settings and small tools, under the module path that tinygrad programs import."""

from tqdm import tqdm, trange

from weftgrad.ir.index import prod
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.settings import DEBUG, DEV, JIT, NOOPT, TRAINING, Context, getenv

__all__ = [
    "DEBUG",
    "DEV",
    "JIT",
    "NOOPT",
    "TRAINING",
    "Context",
    "GlobalCounters",
    "getenv",
    "prod",
    "tqdm",
    "trange",
]
