"""Quantised weights, laid out for a CPU's dot instructions, and their product with activations.

A file keeps each row's blocks together, so a vector would run along one sum, which must then be
added up across lanes for every scale. Here 16 rows lie side by side, four codes of each in turn:
a lane is an output, and a scale is one more vector. It takes about as many bytes as the file.

Activations are rounded to bytes, with a scale for every 16 or 32. llama.cpp has one for 32 or 256.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from weftgrad.formats.quantized import Blocks, Quantized, looked_up
from weftgrad.ir.kernel.dots import VPDPBUSD, WORD_BYTES
from weftgrad.ir.target import Target
from weftgrad.tensor import Tensor, dtypes

ROWS = 16
# The bits of a code in each, lowest first. A run of 16 has too few single bits to fill a word.
_PLANES = {2: (2,), 3: (4,), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


def has_byte_dots(target: Target) -> bool:
    return any(dot.a.itemsize == 1 for dot in target.dots)


class Interleaved(NamedTuple):
    """A matrix in groups of `ROWS` rows. It is padded with zeros to whole groups."""

    planes: dict[int, Tensor]  # By their lowest bit: (group, run, vector, row, member of a word).
    widths: tuple[int, ...]
    blocks: Blocks  # Its factors are (group, block or run, row). Its `codes` are not used.
    shape: tuple[int, ...]
    is_signed: bool  # Whole bytes are multiplied without their offset, unless one must be unsigned.

    @classmethod
    def of(cls, weight: Quantized, target: Target) -> Interleaved:
        (rows, depth), parts = weight.shape, weight.scheme.unpack(weight.blocks)
        run = int(parts.codes.shape[2])
        bits = weight.scheme.bits
        is_signed = (bits == 8 or bool(parts.levels)) and VPDPBUSD not in target.dots
        widths = _PLANES[bits]

        def in_groups(x: Tensor) -> Tensor:
            x = x.reshape(rows, -1).pad(((0, -rows % ROWS), (0, 0)))
            return x.reshape(-1, ROWS, x.shape[1])

        planes, lowest = {}, 0
        for width in widths:
            shape = -1, ROWS, depth // run, run * width // 8 // WORD_BYTES, 8 // width, WORD_BYTES
            fields = (in_groups(parts.codes) >> lowest & (1 << width) - 1).reshape(shape)
            shifted = (fields[..., i, :] << i * width for i in range(8 // width))
            packed = reduce(operator.or_, shifted).cast(dtypes.uint8).contiguous()
            planes[lowest] = packed.permute(0, 2, 3, 1, 4).contiguous()
            lowest += width

        def interleaved(factor: Tensor) -> Tensor:
            narrow = factor if factor.dtype.is_float else factor.cast(dtypes.int8)
            return in_groups(narrow).transpose(1, 2).contiguous()

        blocks = parts.with_factors(interleaved)._replace(codes=planes[0])
        Tensor.realize(*planes.values(), *(x for x in blocks if isinstance(x, Tensor)))
        return cls(planes, widths, blocks, weight.shape, is_signed)

    def _codes(self) -> Tensor:
        """As bytes of shape (row, run, element), joined from each plane's part."""
        fields = []
        for (lowest, plane), width in zip(self.planes.items(), self.widths, strict=True):
            spread = (
                plane.permute(0, 3, 1, 2, 4).unsqueeze(4).expand(-1, -1, -1, -1, 8 // width, -1)
            )
            shifts = (Tensor.arange(8 // width, dtype=dtypes.uint8) * width).unsqueeze(1)
            shape = -1, plane.shape[1], self.shape[1] // int(plane.shape[1])
            shifts = shifts.expand(spread.shape).reshape(shape)
            fields.append((spread.reshape(shape) >> shifts & (1 << width) - 1) << lowest)
        codes: Tensor = reduce(operator.or_, fields)
        return codes

    def _by_run(self, factor: Tensor) -> Tensor:
        """As floats of shape (row, run)."""
        runs = int(self.planes[0].shape[1])
        repeats = runs // int(factor.shape[1])
        spread = factor.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, repeats)
        return spread.reshape(-1, runs).float()

    def float(self) -> Tensor:
        blocks = self.blocks.with_factors(lambda x: self._by_run(x).unsqueeze(2))
        values = blocks._replace(codes=self._codes().cast(dtypes.int32)).float()
        return values.flatten(1)[: self.shape[0]]

    def linear(self, x: Tensor) -> Tensor:
        """x @ self.T, in float32. A run's products are summed as integers, and then scaled."""
        blocks, runs = self.blocks, int(self.planes[0].shape[1])
        # The formats with plain scales are accurate enough to deserve two steps in each run.
        parts = 2 if blocks.scales is None else 1
        length = self.shape[1] // runs // parts
        codes, steps = _as_bytes(x.float().reshape(x.shape[0], runs, parts, length))
        weights = self._codes()
        weights = looked_up(weights, blocks.levels) if blocks.levels else weights
        if self.is_signed:
            weights, blocks = (weights ^ 128).bitcast(dtypes.int8), blocks._replace(offset=0)

        def dots(part: int) -> Tensor:
            own = codes[:, :, part], weights[..., part * length : (part + 1) * length]
            sums = Tensor.einsum("mrk,nrk->mrn", *(y.cast(dtypes.int32) for y in own))
            return sums.float() * steps[:, :, part]

        def factor(half: Tensor, small: Tensor | None) -> Tensor:
            """Multiplied at full size, or the compiler would store the product of the two."""
            own = [self._by_run(y).T.expand(terms.shape) for y in (half, small) if y is not None]
            return own[0] if small is None else own[0] * own[1]

        terms = _total(map(dots, range(parts)))
        sums = codes.cast(dtypes.int32).sum(3, keepdim=True).float() * steps
        sums = (sums * -blocks.offset if blocks.offset else sums).contiguous()
        sums = _total(sums[:, :, part] for part in range(parts))
        terms = (terms + sums if blocks.offset else terms) * factor(blocks.scale, blocks.scales)
        if blocks.minimum is not None:  # No format has an offset too.
            terms = terms + sums * factor(blocks.minimum, blocks.minimums)
        result: Tensor = terms.sum(1)[:, : self.shape[0]]
        return result


def _total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(Tensor.__add__, terms)


def _as_bytes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and the step between them, for each run along the last axis."""
    step = x.abs().max(-1, keepdim=True) / 127
    codes = (step > 0).where(x / step, 0).round().clip(-127, 127).cast(dtypes.int8)
    codes = codes.maximum(-127)  # This changes none, but proves it: ranges are known of integers.
    return codes.contiguous(), step.contiguous()
