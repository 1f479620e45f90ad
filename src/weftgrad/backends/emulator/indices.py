"""Evaluates one node of an index, given the values of its operands.

An index is a Python int while it is the same for all lanes and threads, and else 64 bits wide.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from weftgrad.backends.emulator.values import Value, computed
from weftgrad.errors import CompilerError
from weftgrad.ir.index import FloorDiv, Index, Lane, Lookup, Min, Mod, Product, Size, Sum
from weftgrad.ir.node import Node


def evaluate_index(node: Index, values: Mapping[Node, Value]) -> Value:
    return computed(_number(node, values), *[values[child] for child in node.children])


def _number(node: Index, values: Mapping[Node, Value]) -> Any:
    def of(x: Size) -> Any:
        return x if isinstance(x, int) else values[x].data

    match node:
        case Sum(terms, constant):
            parts = [values[term].data * c if c != 1 else values[term].data for term, c in terms]
            # The smallest first, so that few of the additions are of full size.
            return sum(sorted(parts, key=lambda part: getattr(part, "size", 0)), constant)
        case FloorDiv(x, by):
            return of(x) // _at_least_one(of(by))
        case Mod(x, by):
            return of(x) % _at_least_one(of(by))
        case Lane(count):
            return np.arange(count).reshape(count, 1, 1)
        case Product(factors):
            return math.prod(map(of, factors))
        case Min(a, b):
            return _plain(np.minimum(of(a), of(b)))
        case Lookup(x, most):
            return _plain(np.minimum(np.maximum(values[x].data.astype(np.int64), 0), most))
    raise CompilerError(f"{node} has no value in this kernel")


def _at_least_one(divisor: Any) -> Any:
    return max(divisor, 1) if isinstance(divisor, int) else np.maximum(divisor, 1)


def _plain(number: Any) -> Any:
    return number.item() if number.size == 1 else number
