"""Short Fourier transforms: each thread does a whole one in its registers.

    # before
    y[i, k] = dft(x[i, j] for j)[k]
    # after
    i = 256*task + thread
    y[i, 0], y[i, 1], ... = butterflies(x[i, 0], x[i, 1], ...)

`compiler/passes/fourier.py` has cut longer ones into passes of these, with twiddles as prologues.
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.butterflies import dft
from weftgrad.codegen.nest import Nest, Spectrum, points
from weftgrad.codegen.templates.gpu.threads import each_thread
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target


def fourier(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    b, (k, part) = Builder(nest.name, target), nest.inner
    with each_thread(b, nest.axes) as place:
        (store,) = substitute(nest.stores, place)
        (spectrum,) = find(Spectrum, store)
        parts = spectrum.real, spectrum.imag
        inputs = [substitute(parts, {spectrum.axis: j}) for j in range(spectrum.length)]
        outputs = dft([(b.local(real), b.local(imag)) for real, imag in inputs], spectrum.sign)
        for i, pair in enumerate(outputs[: points([k])]):
            for p, value in enumerate(pair):
                b.add(substitute(store, {spectrum: value, k: i, part: p}))
    yield [b.finish()]
