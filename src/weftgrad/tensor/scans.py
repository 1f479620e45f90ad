"""Tensor methods that run along an axis: cumulative operations and sorting."""

from __future__ import annotations

from weftgrad.tensor.reductions import Reductions


class Scans(Reductions):
    pass
