"""Index algebra: integer expressions for sizes, coordinates and addresses.

A `Size` is a Python int or an `Index`. Arithmetic keeps it in a normal form, a sum of terms with
integer coefficients, and every Index knows its bounds. The rules at the end use bounds and
divisibility to remove the divisions that reshapes bring. Division rounds down, as in Python.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from weftgrad.errors import ShapeError
from weftgrad.ir.node import Node, Symbol, ir_node, lazy, map_nested, substitute
from weftgrad.ir.rewrite import RuleSet, memoized, rule


class Index(Node):
    """An unbounded integer, or one per vector lane, known to lie in [low, high]."""

    low: int
    high: int
    shape: tuple[int, ...]  # () or (lanes,)

    def bounded(self, low: int, high: int) -> None:
        shape: tuple[int, ...] = ()
        for child in self.children:
            shape = max(shape, getattr(child, "shape", ()))
        self.__dict__.update(low=low, high=high, shape=shape)

    @lazy
    def rank(self) -> int:
        """Orders terms the same way in every process."""
        text = repr(map_nested(self.fields, lambda child: getattr(child, "rank", 0)))
        return zlib.crc32(text.encode())

    def __add__(self, other: Size) -> Size:
        return _plus(self, other, 1) if isinstance(other, (int, Index)) else NotImplemented

    def __sub__(self, other: Size) -> Size:
        return _plus(self, other, -1) if isinstance(other, (int, Index)) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return _plus(other, self, -1)

    def __neg__(self) -> Size:
        return multiply(self, -1)

    def __mul__(self, other: Size) -> Size:
        return multiply(self, other) if isinstance(other, (int, Index)) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        return FloorDiv.make(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return FloorDiv.make(other, self)

    def __mod__(self, other: Size) -> Size:
        return Mod.make(self, other)

    def __rmod__(self, other: Size) -> Size:
        return Mod.make(other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Size) -> bool:
        if not isinstance(other, int | Index):
            return NotImplemented
        if low(gap := self - other) < 0 <= high(gap):
            raise ShapeError(f"cannot branch on {self} < {other}: the bounds allow both answers")
        return high(gap) < 0

    def __le__(self, other: Size) -> bool:
        return self < other + 1

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        if self.low <= 0 <= self.high:
            raise ShapeError(f"cannot branch on {self}: it may or may not be zero")
        return True

    def __repr__(self) -> str:
        """A user's message has the numbers of this call."""
        is_bound = self.symbols and all(type(symbol) is Bound for symbol in self.symbols)
        return str(self.typical) if is_bound else self.show(repr)

    def show(self, part: Any) -> str:
        """As a Python expression, with `part` writing each operand."""
        raise NotImplementedError

    def compute(self, part: Callable[[Size], int]) -> int:
        """Its value, with `part` giving that of each operand."""
        raise ShapeError(f"{self} has no value: bind its variables with Variable.bind")

    @lazy
    def typical(self) -> int:
        """See `hint`."""
        return self.compute(hint) if isinstance(self, _ARITHMETIC) else self.high


UNBOUNDED = 2**31 - 1  # The `high` of a size that nobody has given a bound.
MOST_DIVISION_STEPS = 4
Size = int | Index
Shape = tuple[Size, ...]
Terms = dict[Index, int]


@ir_node
class Var(Index, Symbol):
    """A loop counter, a task number or a launch argument."""

    name: str
    low: int
    high: int
    hint: int | None = None  # The value to optimise for. By default, the highest.

    def infer(self) -> None:
        self.bounded(self.low, self.high)
        rank = zlib.crc32(repr(self.fields[:3]).encode())  # The hint does not reorder any sum.
        self.derive(typical=self.high if self.hint is None else self.hint, rank=rank)

    def show(self, part: Any) -> str:
        return self.name


@ir_node
class Bound(Index, Symbol):
    """A user's variable with its value. Realizing makes it a Var and passes the value at launch."""

    var: Var
    value: int

    def infer(self) -> None:
        self.bounded(self.var.low, self.var.high)
        self.derive(name=self.var.name, free=frozenset(), typical=self.value)

    def compute(self, part: Callable[[Size], int]) -> int:
        return self.value

    def show(self, part: Any) -> str:
        return f"{self.var.name}={self.value}"


@ir_node
class Axis(Index, Symbol):
    """A coordinate that runs over [0, extent), before any loop has been chosen for it."""

    name: str
    extent: Size

    def infer(self) -> None:
        self.bounded(0, max(high(self.extent) - 1, 0))
        self.derive(typical=max(hint(self.extent) - 1, 0))

    def show(self, part: Any) -> str:
        return self.name


@ir_node
class Lane(Index):
    """The vector 0, 1, ... Putting `start + Lane(n)` for a coordinate vectorises an expression."""

    count: int

    def infer(self) -> None:
        self.bounded(0, self.count - 1)
        self.derive(shape=(self.count,))

    def show(self, part: Any) -> str:
        return f"lane({self.count})"


@ir_node
class Lookup(Index):
    """An integer read from data, clamped to [0, high] so that it is safe in an address."""

    value: Any  # An integer Expr.
    high: int

    def infer(self) -> None:
        self.bounded(0, self.high)

    def show(self, part: Any) -> str:
        return f"lookup({part(self.value)}, {self.high})"


@ir_node
class Sum(Index):
    """An affine combination of terms: the normal form of addition."""

    terms: tuple[tuple[Index, int], ...]  # Largest coefficient first. No term is a Sum.
    constant: int

    def infer(self) -> None:
        least = most = self.constant
        for t, c in self.terms:
            least += c * (t.low if c > 0 else t.high)
            most += c * (t.high if c > 0 else t.low)
        self.bounded(least, most)

    @classmethod
    @memoized
    def make(cls, terms: tuple[tuple[Size, int], ...], constant: int) -> Size:
        return weighted_sum(terms, constant)

    def compute(self, part: Callable[[Size], int]) -> int:
        return sum([c * part(t) for t, c in self.terms], self.constant)

    def show(self, part: Any) -> str:
        def term(t: Index, c: int) -> str:
            return part(t) if c == 1 else f"{c}*{_bracket(t, part)}"

        parts = [term(t, c) for t, c in self.terms] + [str(self.constant)] * (self.constant != 0)
        return " + ".join(parts).replace("+ -", "- ")


@ir_node
class Product(Index):
    """A product of unknowns, which only symbolic sizes bring."""

    factors: tuple[Index, ...]

    def infer(self) -> None:
        ends = [1]
        for factor in self.factors:
            ends = [e * f for e in (min(ends), max(ends)) for f in (factor.low, factor.high)]
        self.bounded(min(ends), max(ends))

    @classmethod
    @memoized
    def make(cls, factors: tuple[Size, ...]) -> Size:
        return prod(factors)

    def compute(self, part: Callable[[Size], int]) -> int:
        return math.prod(map(part, self.factors))

    def show(self, part: Any) -> str:
        return "*".join(_bracket(factor, part) for factor in self.factors)


@ir_node
class FloorDiv(Index):
    """x // by, for by >= 0. A divisor of zero, as in an empty loop, acts as one."""

    x: Size
    by: Size

    def infer(self) -> None:
        divisors = max(low(self.by), 1), max(high(self.by), 1)
        ends = [x // d for x in (low(self.x), high(self.x)) for d in divisors]
        self.bounded(min(ends), max(ends))

    @classmethod
    def make(cls, x: Size, by: Size) -> Size:
        if _is_negative_divisor(by):
            return -x // -by
        if isinstance(x, int) and isinstance(by, int):
            return x // max(by, 1)
        return x if by == 1 or by == 0 else _simplified(cls(x, by))

    def compute(self, part: Callable[[Size], int]) -> int:
        return part(self.x) // max(part(self.by), 1)

    def show(self, part: Any) -> str:
        return f"{_bracket(self.x, part)}//{_bracket(self.by, part)}"


@ir_node
class Mod(Index):
    """x - by * (x // by)."""

    x: Size
    by: Size

    def infer(self) -> None:
        most = max(high(self.by) - 1, 0)
        self.bounded(0, min(most, high(self.x)) if low(self.x) >= 0 else most)

    @classmethod
    def make(cls, x: Size, by: Size) -> Size:
        if _is_negative_divisor(by):
            return -(-x % -by)
        if isinstance(x, int) and isinstance(by, int):
            return x % max(by, 1)
        return 0 if by == 1 or by == 0 else _simplified(cls(x, by))

    def compute(self, part: Callable[[Size], int]) -> int:
        return part(self.x) % max(part(self.by), 1)

    def show(self, part: Any) -> str:
        return f"{_bracket(self.x, part)}%{_bracket(self.by, part)}"


@ir_node
class Min(Index):
    a: Size
    b: Size

    def infer(self) -> None:
        self.bounded(min(low(self.a), low(self.b)), min(high(self.a), high(self.b)))

    @classmethod
    def make(cls, a: Size, b: Size) -> Size:
        return minimum(a, b)

    def compute(self, part: Callable[[Size], int]) -> int:
        return min(part(self.a), part(self.b))

    def show(self, part: Any) -> str:
        return f"min({part(self.a)}, {part(self.b)})"


_ARITHMETIC = Sum, Product, FloorDiv, Mod, Min


def _bracket(x: Size, part: Any) -> str:
    text: str = part(x)
    compound = isinstance(x, Sum | Product | FloorDiv | Mod) and not text.isidentifier()
    return f"({text})" if compound or text.startswith("-") else text


def _is_negative_divisor(by: Size) -> bool:
    """One whose bounds allow both signs, like the length n - 2 of a slice, counts as positive."""
    if low(by) >= 0 or high(by) <= 0:
        return low(by) < 0
    value = substitute(by, {s: s.value for s in symbols_of(by) if isinstance(s, Bound)})
    if isinstance(value, int) and value < 0:
        raise ShapeError(f"cannot divide by {by}: it is negative, but its range allows both signs")
    return False


# ---- Questions ----


def low(x: Size) -> int:
    return x if isinstance(x, int) else x.low


def high(x: Size) -> int:
    return x if isinstance(x, int) else x.high


def hint(x: Size) -> int:
    """Its value in a typical run. It may decide how fast code is, but never what is safe."""
    return x if isinstance(x, int) else x.typical


def counter(name: str, start: Size, stop: Size) -> Var:
    """The variable of a loop over [start, stop)."""
    return Var(name, low(start), max(high(stop) - 1, low(start)))


def symbols_of(x: Size) -> frozenset[Node]:
    return frozenset() if isinstance(x, int) else x.symbols


def terms_of(x: Size) -> tuple[tuple[tuple[Index, int], ...], int]:
    """x as (term, coefficient) pairs and a constant."""
    if isinstance(x, int):
        return (), x
    return (x.terms, x.constant) if isinstance(x, Sum) else (((x, 1),), 0)


def known_factor(x: Size) -> int:
    """A number that always divides x."""
    terms, constant = terms_of(x)
    return math.gcd(constant, *(c for _, c in terms))


@memoized
def stride_of(x: Size, var: Index) -> Size | None:
    """How much x grows per step of `var`, or None if that is not the same for every step."""
    stride: Size = 0
    for term, coefficient in terms_of(x)[0]:
        if var in term.symbols:
            others = list(factors_of(term))
            if var not in others:
                return None
            others.remove(var)
            if any(var in other.symbols for other in others):
                return None
            stride += coefficient * prod(others)
    return stride


def evaluate(x: Size, values: Mapping[Any, int]) -> int:
    return x if isinstance(x, int) else evaluator(values)(x)


def evaluator(values: Mapping[Any, int]) -> Callable[[Size], int]:
    """Evaluates many sizes, and what they share only once. A Bound has its own value by default."""
    return _Evaluated(values).of


class _Evaluated(dict[Any, int]):
    def of(self, x: Size) -> int:
        return x if isinstance(x, int) else self[x]

    def __missing__(self, x: Index) -> int:
        self[x] = value = x.compute(self.of)
        return value


# ---- Arithmetic ----


def weighted_sum(pairs: Iterable[tuple[Size, int]], constant: int = 0) -> Size:
    terms: Terms = {}
    for x, weight in pairs:
        if isinstance(x, int):
            constant += x * weight
        elif type(x) is Sum:
            constant += x.constant * weight
            for term, coefficient in x.terms:
                terms[term] = terms.get(term, 0) + coefficient * weight
        else:
            terms[x] = terms.get(x, 0) + weight
    if not (kept := [pair for pair in terms.items() if pair[1]]):
        return constant
    if len(kept) == 1:
        return kept[0][0] if kept[0][1] == 1 and not constant else Sum(tuple(kept), constant)
    kept.sort(key=lambda pair: (-abs(pair[1]), pair[0].rank))
    node = Sum(tuple(kept), constant)
    return _simplified(node) if node.kinds & Mod.bit else node


@memoized
def _plus(a: Size, b: Size, weight: int) -> Size:
    return weighted_sum(((a, 1), (b, weight)))


def add(*parts: Size) -> Size:
    return weighted_sum([(part, 1) for part in parts])


@memoized
def multiply(a: Size, b: Size) -> Size:
    if isinstance(a, int):
        return weighted_sum([(b, a)])
    if isinstance(b, int):
        return weighted_sum([(a, b)])
    (left, left_constant), (right, right_constant) = terms_of(a), terms_of(b)
    pairs: list[tuple[Size, int]] = [(b, left_constant)]
    for s, c in left:
        pairs.append((s, c * right_constant))
        for t, d in right:
            factors = sorted(factors_of(s) + factors_of(t), key=lambda factor: factor.rank)
            pairs.append((Product(tuple(factors)), c * d))
    return weighted_sum(pairs)


def prod(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


@memoized
def minimum(a: Size, b: Size) -> Size:
    if high(a) <= low(b) or high(gap := a - b) <= 0:
        return a
    return b if high(b) <= low(a) or low(gap) >= 0 else Min(a, b)


def maximum(a: Size, b: Size) -> Size:
    return -minimum(-a, -b)


@overload
def ceil_div(x: int, by: int) -> int: ...
@overload
def ceil_div(x: Size, by: Size) -> Size: ...
def ceil_div(x: Size, by: Size) -> Size:
    return (x + by - 1) // by


def divide_exactly(x: Size, by: Size) -> Size | None:
    """x / by, where that is a whole number whatever values the variables take."""
    if x == by:
        return 1
    if by == 0:
        return None
    whole, rest = _split_multiples(x, by)
    return whole if rest == 0 else None


def clamped(value: Any, size: Size) -> Size:
    """An integer read from data, as a coordinate on an axis of this size."""
    place = Lookup(value, min(high(size), 2**62) - 1)
    return place if isinstance(size, int) else minimum(place, maximum(size - 1, 0))


def factors_of(term: Index) -> tuple[Index, ...]:
    return term.factors if isinstance(term, Product) else (term,)


def _split_multiples(x: Size, by: Size) -> tuple[Size, Size]:
    """(whole, rest) with x = whole * by + rest, by moving the terms that `by` divides."""
    terms, constant = terms_of(x)
    if isinstance(by, int):
        whole = weighted_sum([(t, c // by) for t, c in terms if c % by == 0], constant // by)
        return whole, weighted_sum([(t, c) for t, c in terms if c % by], constant % by)
    # Long division of polynomials, with the terms of highest degree first.
    lead, weight = max(terms_of(by)[0], key=_degree)
    whole, rest = 0, x
    for _ in range(MOST_DIVISION_STEPS):
        parts = [
            (term, coefficient // weight * quotient)
            for term, coefficient in terms_of(rest)[0]
            if coefficient % weight == 0 and (quotient := _without(term, lead)) is not None
        ]
        if not parts:
            break
        most = max(len(factors_of(term)) for term, _ in parts)
        part = add(*(part for term, part in parts if len(factors_of(term)) == most))
        whole, rest = whole + part, rest - part * by
    return whole, rest


def _degree(pair: tuple[Index, int]) -> tuple[int, list[int]]:
    """Orders products so that multiplying by a common factor keeps the order, and division ends."""
    return len(factors := factors_of(pair[0])), sorted([x.rank for x in factors], reverse=True)


def _without(term: Index, divisor: Index) -> Size | None:
    """term / divisor, if it has all the divisor's factors."""
    left = list(factors_of(term))
    for factor in factors_of(divisor):
        if factor not in left:
            return None
        left.remove(factor)
    return prod(left)


def _is_below(x: Size, limit: Size) -> bool:
    """Whether 0 <= x < limit, knowing that an axis stays below its extent."""
    terms = terms_of(x)[0]
    if low(x) < 0 or not all(c > 0 and all(f.low >= 0 for f in factors_of(t)) for t, c in terms):
        return False
    largest: Size = terms_of(x)[1]
    for term, c in terms:
        largest += c * prod(f.extent - 1 if isinstance(f, Axis) else f for f in factors_of(term))
    return low(limit - largest) > 0


# ---- Rules, applied as each node is built ----


def _divided(node: FloorDiv | Mod, quotient: Size, remainder: Size) -> Size:
    """Each identity below gives both halves of a division. Picks the one that `node` is."""
    return quotient if isinstance(node, FloorDiv) else remainder


@rule(FloorDiv, Mod)
def fold_known_quotient(node: FloorDiv | Mod) -> Size | None:
    """x // n -> q and x % n -> x - q*n, when bounds leave only one quotient q.

    Indexing through a reshape takes each coordinate modulo its axis size. Loop bounds often
    prove that it never wraps, which saves a division and exposes contiguous loads.
    """
    x, by = node.x, node.by
    if isinstance(by, int):
        quotient = low(x) // by
        return _divided(node, quotient, x - quotient * by) if quotient == high(x) // by else None
    return _divided(node, 0, x) if _is_below(x, by) else None


@rule(FloorDiv, Mod)
def take_out_multiples(node: FloorDiv | Mod) -> Size | None:
    """(n*a + b) // n -> a + b // n and (n*a + b) % n -> b % n."""
    whole, rest = _split_multiples(node.x, node.by)
    if whole == 0:
        return None
    if isinstance(node.by, Index):  # Worth it only if no division is left.
        return _divided(node, whole, rest) if _is_below(rest, node.by) else None
    return whole + rest // node.by if isinstance(node, FloorDiv) else rest % node.by


@rule(FloorDiv, Mod)
def cancel_common_factor(node: FloorDiv | Mod) -> Size | None:
    """(g*a + b) // (g*n) -> a // n and (g*a + b) % (g*n) -> g*(a % n) + b, for 0 <= b < g.

    With b a vector's lanes, this shows that they all fall in one row.
    """
    if not isinstance(node.by, int):
        return None
    factor = node.by
    for _, coefficient in terms_of(node.x)[0]:
        if (factor := math.gcd(factor, coefficient)) == 1:
            break
        a, b = _split_multiples(node.x, factor)
        if (carry := low(b) // factor) == high(b) // factor:
            a, b, n = a + carry, b - carry * factor, node.by // factor
            return a // n if isinstance(node, FloorDiv) else factor * (a % n) + b
    return None


@rule(FloorDiv)
def merge_divisions(node: FloorDiv) -> Size | None:
    """(x // a + c) // b -> (x + a*c) // (a*b)."""
    match terms_of(node.x), node.by:
        case (((FloorDiv(x, int(a)), 1),), c), int(b):
            return (x + a * c) // (a * b)
    return None


@rule(FloorDiv, Mod)
def see_through_mod(node: FloorDiv | Mod) -> Size | None:
    """x % (n*m) // n -> x // n % m and x % (n*m) % n -> x % n."""
    match node.x, node.by:
        case Mod(x, int(outer)), int(n) if outer % n == 0:
            return x // n % (outer // n) if isinstance(node, FloorDiv) else x % n
    return None


@rule(Sum)
def rejoin_digits(node: Sum) -> Size | None:
    """n*(x // n) + x % n -> x, and n*(x // n % m) + x % n -> x % (n*m).

    A reshape splits a position into digits, and addressing a dense buffer joins them again.
    """
    present = dict(node.terms)
    for term, weight in node.terms:
        digit = next((f for f in factors_of(term) if isinstance(f, Mod)), None)
        if digit is None or len(present) == 1:
            continue
        others = list(factors_of(term))
        others.remove(digit)
        scale, x, n = weight * prod(others), digit.x, digit.by
        options = [(x // n, x)]
        if isinstance(n, int):
            sizes = [t.by for t, c in node.terms if isinstance(t, Mod) and c == weight * n]
            options += [(x // n % m, x % (n * m)) for m in sizes if isinstance(m, int)]
        for upper, joined in options:
            wanted, constant = terms_of(scale * n * upper)
            if wanted and all(t is not term and present.get(t) == c for t, c in wanted):
                gone = {term, *dict(wanted)}
                rest = [(t, c) for t, c in node.terms if t not in gone]
                return weighted_sum([*rest, (scale * joined, 1)], node.constant - constant)
    return None


INDEX_RULES = RuleSet(
    fold_known_quotient,
    take_out_multiples,
    cancel_common_factor,
    merge_divisions,
    see_through_mod,
    rejoin_digits,
)


@memoized
def _simplified(node: Index) -> Size:
    match = INDEX_RULES.first_match(node)
    return match[1] if match else node
