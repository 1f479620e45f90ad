"""Fast Fourier transforms that fit in the cache, with a different transform in each lane.

    # before
    y[i, k] = dft(x[i, j] for j)[k]
    # after, for each vector's worth of rows i
    first[j] = x[i:i+lanes, j]  # The prologue, and a transpose.
    for each radix: # A pass of Stockham's algorithm, which needs no reordering afterwards.
        second = butterflies(first * twiddles); first, second = second, first
    y[i:i+lanes, k] = first[k]  # A transpose again.

So no butterfly needs a shuffle, and a twiddle is one scalar for all lanes. A real signal of even
length is transformed as half as many complex numbers, and one more pass tells its two halves apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.butterflies import LONGEST_IN_REGISTERS, Pair, dft, radices, times, unit_root
from weftgrad.codegen.loops import Strip, parallel, strips, task_count, transposed
from weftgrad.codegen.nest import Anchor, Nest, Spectrum, main_load, merged, typical, volume
from weftgrad.codegen.pairs import interleaved
from weftgrad.codegen.templates.cpu.map import elementwise
from weftgrad.ir.dtype import int32
from weftgrad.ir.expr import Expr, IndexValue, less
from weftgrad.ir.index import Axis, Lane, Size, ceil_div, minimum, stride_of
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target


def fourier(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    nest = _with_lane_axis(nest, target)
    (spectrum,), (*outer, row) = find(Spectrum, nest), nest.axes
    n, dtype, lanes = spectrum.length, spectrum.dtype, target.lanes(spectrum.dtype)
    is_real = spectrum.imag is spectrum.imag.like(0) and n % 2 == 0 and n > LONGEST_IN_REGISTERS
    length = n // 2 if is_real else n
    factors = radices(length, min(LONGEST_IN_REGISTERS, target.vector_registers // 2))
    roots = Buffer("roots", dtype, 2 * n)

    b = Builder(nest.name, target)
    here, spare = (b.scratch(dtype, 2 * n * lanes, "work") for _ in range(2))
    band = Axis("band", ceil_div(row.extent, lanes))
    tasks = task_count(target, volume(nest.axes) * n * 8 * n.bit_length())
    with parallel(b, [*outer, band], tasks) as place:
        rows = Strip.ragged(row, place[band] * lanes, lanes)
        _gather(b, substitute(spectrum, place), is_real, rows, here)
        done = 1
        for radix in factors:
            groups = length // (done * radix)
            _stockham_pass(b, here, spare, roots, (groups, radix, done), spectrum.sign)
            here, spare, done = spare, here, done * radix
        if is_real:
            _untangle(b, here, spare, roots, length, nest.inner[0].extent)
            here = spare
        _scatter(b, substitute(nest.stores[0], place), nest.inner, rows, here)
    kernel = b.finish()
    yield [_roots(roots, spectrum, target), kernel] if roots in kernel.buffers else [kernel]


def _is_dense(access: Load | Store | None, axis: Axis) -> bool:
    return access is not None and stride_of(access.offset, axis) in (1, 2)


def _with_lane_axis(nest: Nest, target: Target) -> Nest:
    """Its last axis will run along the lanes: one that is dense in memory, or else all as one."""
    load, store = main_load(nest), nest.stores[0]
    for axis in reversed(nest.axes):
        is_dense = _is_dense(load, axis) or _is_dense(store, axis)
        if is_dense and 2 * typical([axis]) >= target.lanes(store.buffer.dtype):
            return nest.replace(axes=(*(x for x in nest.axes if x is not axis), axis))
    whole, parts = merged(nest.axes) if nest.axes else (Axis("row", 1), {})
    return nest.replace(axes=(whole,), stores=substitute(nest.stores, parts))


def _roots(roots: Buffer, spectrum: Spectrum, target: Target) -> Kernel:
    """All cosines, and then all sines."""
    k = Axis("k", n := spectrum.length)
    cos, sin = unit_root(IndexValue.make(k * spectrum.sign, int32), n, roots.dtype)
    nest = Nest(Anchor.MAP, (k,), (), (Store(roots, k, cos), Store(roots, n + k, sin)))
    return elementwise(nest, target).replace(name=f"roots_{n}")


def _slot(work: Buffer, number: Size, lanes: int) -> Load:
    """Element k has its real parts in slot 2k, and its imaginary parts in the next."""
    return Load(work, number * lanes + Lane(lanes))


def _element(work: Buffer, k: Size, lanes: int) -> Pair:
    return _slot(work, 2 * k, lanes), _slot(work, 2 * k + 1, lanes)


def _turned(x: Pair, roots: Buffer, turn: Size) -> Pair:
    return x if turn == 0 else times(x, (Load(roots, turn), Load(roots, roots.size // 2 + turn)))


def _put(b: Builder, work: Buffer, number: Size, value: Expr, lanes: int) -> None:
    b.store(work, _slot(work, number, lanes).offset, value)


def _stockham_pass(
    b: Builder, source: Buffer, to: Buffer, roots: Buffer, split: tuple[int, int, int], sign: int
) -> None:
    """In each of some groups, it joins `radix` transforms of the length `done`."""
    (groups, radix, done), lanes = split, b.target.lanes(roots.dtype)
    step = roots.size // (2 * radix * done)
    with b.loop(0, groups, "group") as group, b.loop(0, done, "k") as k:
        inputs = []
        for r in range(radix):
            x = _element(source, (r * groups + group) * done + k, lanes)
            inputs.append(_turned(x, roots, r * k * step))
        for r, parts in enumerate(dft(inputs, sign)):
            for part, value in enumerate(parts):
                _put(b, to, 2 * ((group * radix + r) * done + k) + part, value, lanes)


def _untangle(
    b: Builder, source: Buffer, to: Buffer, roots: Buffer, half: int, count: Size
) -> None:
    """The first terms of a real signal's transform, from that of x[::2] + i * x[1::2]."""
    lanes = b.target.lanes(roots.dtype)
    with b.loop(0, count, "k") as k:
        (p, q), (r, s) = (_element(source, i % half, lanes) for i in (k, 2 * half - k))
        p, q, r, s = (x * 0.5 for x in (p, q, r, s))  # First, so that no sum overflows.
        of_even, of_odd = (p + r, q - s), _turned((q + s, r - p), roots, k)
        for part in (0, 1):
            _put(b, to, 2 * k + part, of_even[part] + of_odd[part], lanes)


def _gather(b: Builder, spectrum: Spectrum, is_real: bool, rows: Strip, work: Buffer) -> None:
    """Runs the prologue, along whichever axis is dense in memory."""
    j, lanes = spectrum.axis, rows.lanes
    parts = [spectrum.real] if is_real else [spectrum.real, spectrum.imag]
    if _is_dense(main_load(spectrum), rows.axis):
        with b.loop(0, j.extent, "j") as i:
            for part, value in enumerate(rows.vectorize(substitute(tuple(parts), {j: i}))):
                _put(b, work, len(parts) * i + part, value, lanes)
        return
    match parts:  # Plain pairs can be transposed as they lie.
        case [Load(buffer, offset, mask), imag] if imag is Load(buffer, offset + 1, mask):
            if stride_of(offset, j) == 2 and j not in mask.symbols:
                start, j = substitute(offset, {j: 0}), Axis("number", 2 * j.extent)
                parts = [Load(buffer, start + j, mask)]
    picks = [minimum(rows.start + i, rows.axis.extent - 1) for i in range(lanes)]
    with b.loop(0, ceil_div(j.extent, lanes), "tile") as tile:
        along = Strip.ragged(j, tile * lanes, lanes)
        for part, value in enumerate(along.vectorize(tuple(parts))):
            vectors = [b.local(substitute(value, {rows.axis: i}), (lanes,)) for i in picks]
            for i, column in enumerate(transposed(vectors)):
                slot = _slot(work, (along.start + i) * len(parts) + part, lanes)
                b.store(work, slot.offset, column, less(along.start + i, j.extent))


def _scatter(b: Builder, store: Store, inner: Sequence[Axis], rows: Strip, work: Buffer) -> None:
    """Runs the store, which may scale, along whichever axis is dense in memory."""
    (k, part), lanes, (spectrum,) = inner, rows.lanes, find(Spectrum, store)

    def result(number: Size) -> Expr:
        return substitute(store.value, {spectrum: _slot(work, number, lanes)})

    if stride_of(store.offset, k) != 2:
        with b.loop(0, k.extent, "k") as i:
            parts = [
                store.replace(
                    offset=substitute(store.offset, {k: i, part: p}), value=result(2 * i + p)
                )
                for p in (0, 1)
            ]
            for one in interleaved(parts, rows):
                b.add(one)
        return
    count, start = 2 * k.extent, substitute(store.offset, {k: 0, part: 0})
    for along in strips(b, Axis("tile", count), lanes):  # Masked stores are slow on some cores.
        numbers = [minimum(along.start + i, count - 1) for i in range(lanes)]
        for i, vector in enumerate(transposed([b.local(result(x)) for x in numbers])):
            row = substitute(start, {rows.axis: minimum(rows.start + i, rows.axis.extent - 1)})
            with b.if_(less(rows.start + i, rows.axis.extent)):
                b.store(store.buffer, row + along.at, vector, along.mask)
