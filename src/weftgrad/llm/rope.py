"""The frequencies of rotary position embeddings (RoPE), and the ways to stretch them."""

from __future__ import annotations

import math

from weftgrad.llm.checkpoint import Rope
from weftgrad.llm.fields import Fields
from weftgrad.support.reading import fault

LARGEST_HEAD = 4096


def rope_of(settings: Fields, head_size: int, context: int) -> Rope:
    """`settings` has the keys of transformers' `rope_parameters`."""
    base, kind = settings.get("rope_theta", float, 1e4), settings.get("rope_type", str, "default")
    head_size = int(head_size * min(settings.get("partial_rotary_factor", float, 1.0), 1))
    if head_size % 2 or not 0 < head_size <= LARGEST_HEAD or base <= 1:
        raise fault(settings.name, f"heads of {head_size} cannot turn with a base of {base}")
    plain = [base ** (-i / head_size) for i in range(0, head_size, 2)]
    if kind in ("default", "dynamic"):  # The second differs only beyond the context.
        return Rope(tuple(plain))
    trained, gain = settings.get("original_max_position_embeddings", int, context), 1.0
    implied = context / trained if kind in ("yarn", "longrope") else None
    factor = settings.get("factor", float, implied)
    if kind == "longrope":
        short, long = (_divided(plain, settings, f"{x}_factor") for x in ("short", "long"))
        gain = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
        return Rope(short, settings.get("attention_factor", float, gain), False, long, trained)

    # Each scaling blends a frequency (weight 0) with that frequency divided by the factor (1).
    if kind == "linear":
        slowed = [1.0] * len(plain)
    elif kind == "llama3":
        few, many = (settings.get(f"{end}_freq_factor", float) for end in ("low", "high"))
        slowed = [_ramp(trained * f / math.tau, many, few) for f in plain]
    elif kind == "yarn":
        first, last = (
            head_size / 2 * math.log(trained / math.tau / settings.get(key, float, turns), base)
            for key, turns in (("beta_fast", 32.0), ("beta_slow", 1.0))
        )
        if settings.get("truncate", bool, True):
            first, last = math.floor(first), math.ceil(last)
        slowed = [_ramp(i, max(first, 0), min(last, head_size - 1)) for i in range(len(plain))]
        gain = settings.get("attention_factor", float, _yarn_gain(settings, factor))
    else:
        raise fault(settings.name, f"rope scaling {kind!r} is not supported")
    return Rope(tuple(f * (1 - s + s / factor) for f, s in zip(plain, slowed, strict=True)), gain)


def _divided(plain: list[float], settings: Fields, key: str) -> tuple[float, ...]:
    factors = settings.get(key, list)
    if len(factors) != len(plain) or not all(type(x) in (int, float) and x > 0 for x in factors):
        raise fault(settings.name, f"{key} does not have a factor for each frequency")
    return tuple(f / x for f, x in zip(plain, factors, strict=True))


def _yarn_gain(settings: Fields, factor: float) -> float:
    above, below = (settings.get(key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth


def _ramp(x: float, zero: float, one: float) -> float:
    return min(max((x - zero) / ((one - zero) or 1e-3), 0), 1)
