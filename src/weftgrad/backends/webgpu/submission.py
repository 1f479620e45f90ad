"""Records launches and copies over parts of WebGPU buffers, and submits them all at once."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from weftgrad.backends.webgpu.gpu import Gpu
from weftgrad.backends.webgpu.shaders import Shader, compile_kernel, load, too_large
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import uint8
from weftgrad.ir.expr import less
from weftgrad.ir.index import Var, ceil_div
from weftgrad.ir.kernel.statements import Buffer, If, Kernel, Load, Store
from weftgrad.runtime.cache import Recent
from weftgrad.support.locks import lock_that_forks_reset

PIECE_BYTES, COPY_THREADS = 1 << 16, 256  # Of one launch of the kernel that copies bytes.
UNIFORM_BYTES = 1 << 16
_lock = lock_that_forks_reset()  # From writing the uniforms until the commands that read them.


def whole_words(nbytes: int) -> int:
    return max(nbytes + -nbytes % 4, 4)


class Span(NamedTuple):
    """A range of bytes in a WebGPU buffer."""

    buffer: Any
    start: int
    nbytes: int

    def part(self, start: int, nbytes: int) -> Span:
        return Span(self.buffer, self.start + start, min(nbytes, self.nbytes - start))

    def words(self) -> Span:
        """With the rest of the words that it touches."""
        before = self.start % 4
        return Span(self.buffer, self.start - before, whole_words(before + self.nbytes))


def _byte_copy() -> Kernel:
    source, to = (Buffer(name, uint8, PIECE_BYTES + 4) for name in ("source", "to"))
    first, place, count = Var("first", 0, 3), Var("place", 0, 3), Var("count", 1, PIECE_BYTES)
    task = Var("task", 0, PIECE_BYTES // COPY_THREADS - 1)
    i = task * COPY_THREADS + (thread := Var("thread", 0, COPY_THREADS - 1))
    body = If(less(i, count), (Store(to, place + i, Load(source, first + i)),))
    grid, block = ((task, ceil_div(count, COPY_THREADS)),), ((thread, COPY_THREADS),)
    return Kernel("copy_bytes", (source, to), (first, place, count), grid, block, (body,))


class Supplies:
    """What one submission leaves for the next."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.uniforms: list[Any] = []  # Writes to them are queued, so they can be reused at once.
        self._gathered: Span | None = None
        # A bind group is slow to make. It keeps its buffers alive, so freeing one clears this.
        self.groups = Recent[tuple[Any, ...], Any](4096)

    def storage(self, nbytes: int) -> Span:
        with self.gpu.using(f"allocating {nbytes:,} bytes"):
            usage, size = "STORAGE|COPY_SRC|COPY_DST", whole_words(nbytes)
            return Span(self.gpu.device.create_buffer(size=size, usage=usage), 0, nbytes)

    def reserve(self, uniform_buffers: int = 0, gathered_bytes: int = 0) -> None:
        while len(self.uniforms) < uniform_buffers:
            with self.gpu.using("allocating uniforms"):
                usage = "UNIFORM|COPY_DST"
                self.uniforms.append(self.gpu.device.create_buffer(size=UNIFORM_BYTES, usage=usage))
        if gathered_bytes > (self._gathered.nbytes if self._gathered else 0):
            self._gathered = self.storage(gathered_bytes)
            self.groups.clear()

    def gathered(self, nbytes: int) -> Span:
        """Room for inputs that share a binding. Commands run in order, so all launches share it."""
        self.reserve(gathered_bytes=nbytes)
        assert self._gathered is not None
        return self._gathered.part(0, nbytes)

    @cached_property
    def byte_copy(self) -> Shader:
        return load("copy_bytes", compile_kernel(_byte_copy(), self.gpu), self.gpu)


def needs_of(launches: Sequence[tuple[Shader, list[int], int]], gpu: Gpu) -> tuple[int, int]:
    """What to `reserve`. A launch is a shader, the bytes of its buffers, and how many numbers."""
    widest, gathered_bytes = 1, 0
    for shader, sizes, numbers in launches:
        widest = max(widest, struct.calcsize(_uniform_form(len(sizes), numbers)))
        last = max(shader.bindings, default=0)  # The only one that can be shared.
        sharing = [n for n, binding in zip(sizes, shader.bindings, strict=True) if binding == last]
        if len(sharing) > 1:
            gathered_bytes = max(gathered_bytes, sum(map(whole_words, sharing)))
    widest += -widest % gpu.limits["min-uniform-buffer-offset-alignment"]
    return -(-len(launches) // (UNIFORM_BYTES // widest)), gathered_bytes


def _uniform_form(buffers: int, numbers: int) -> str:
    return f"<{2 + buffers}I{numbers}q"


class Submission:
    """One command buffer, while it is being recorded."""

    def __init__(self, supplies: Supplies) -> None:
        self._supplies, self._gpu = supplies, supplies.gpu
        with self._gpu.using("starting a submission"):
            self._encoder = self._gpu.device.create_command_encoder()
        self._pass: Any = None
        self._uniforms: list[bytearray] = []
        self._kernels: dict[str, None] = {}
        self._scratch: set[Any] = set()

    def encoder(self) -> Any:
        """For what cannot be inside a pass of launches."""
        if self._pass is not None:
            self._pass.end()
            self._pass = None
        return self._encoder

    def scratch(self, nbytes: int) -> Span:
        self._scratch.add((span := self._supplies.storage(nbytes)).buffer)
        return span

    def copy(self, source: Span, to: Span) -> None:
        """WebGPU itself copies only whole words, and only between two buffers."""
        if not to.nbytes or source == to:
            return
        if source.buffer is to.buffer:
            staged = self.scratch(source.words().nbytes)
            self.copy(source.words(), staged)
            source = staged.part(source.start % 4, source.nbytes)
        bulk = 0 if source.start % 4 or to.start % 4 else to.nbytes - to.nbytes % 4
        if bulk:
            self.encoder().copy_buffer_to_buffer(*source[:2], *to[:2], bulk)
        for start in range(bulk, to.nbytes, PIECE_BYTES):
            a, b = source.part(start, PIECE_BYTES), to.part(start, PIECE_BYTES)
            tasks, numbers = -(-b.nbytes // COPY_THREADS), [a.start % 4, b.start % 4, b.nbytes]
            self.launch(self._supplies.byte_copy, tasks, [a.words(), b.words()], numbers)

    def launch(
        self, shader: Shader, tasks: int, spans: Sequence[Span], numbers: Sequence[int]
    ) -> None:
        if tasks <= 0:
            return
        if any(span.start % 4 for span in spans):
            raise CompilerError(f"an argument of {shader.name} does not start at a word")
        starts, bound = [0] * len(spans), list[Span]()
        sharers: list[list[int]] = [[] for _ in set(shader.bindings)]
        for argument, binding in enumerate(shader.bindings):
            sharers[binding].append(argument)
        for arguments in sharers:
            span, places = self._binding([spans[i].words() for i in arguments])
            if span.nbytes > self._gpu.limits["max-storage-buffer-binding-size"]:
                raise too_large(shader.name, span.nbytes, self._gpu)
            bound.append(span)
            for argument, place in zip(arguments, places, strict=True):
                starts[argument] = place // 4
        if self._gpu.caps_loops:
            bound.append(Span(self._gpu.cut_short, 0, 4))
        form = _uniform_form(len(starts), len(numbers))
        words = struct.pack(form, 0, shader.number, *starts, *numbers)
        group = self._group(shader, (self._uniform(words), *bound))
        self._pass = self._pass or self._encoder.begin_compute_pass()
        self._pass.set_pipeline(shader.pipeline)
        self._pass.set_bind_group(0, group)
        self._pass.dispatch_workgroups(tasks)
        self._kernels[shader.name], self._gpu.last_kernel = None, shader.name

    def _binding(self, spans: list[Span]) -> tuple[Span, list[int]]:
        """What to bind for these arguments, and where each is in that."""
        if len(spans) == 1:
            buffer, start, nbytes = spans[0]
            before = start % self._gpu.limits["min-storage-buffer-offset-alignment"]
            return Span(buffer, start - before, before + nbytes), [before]
        *places, total = accumulate((span.nbytes for span in spans), initial=0)
        together = self._supplies.gathered(total)
        for span, place in zip(spans, places, strict=True):
            self.copy(span, together.part(place, span.nbytes))
        return together, places

    def _uniform(self, words: bytes) -> Span:
        buffers = self._supplies.uniforms
        words += bytes(-len(words) % self._gpu.limits["min-uniform-buffer-offset-alignment"])
        if not self._uniforms or len(self._uniforms[-1]) + len(words) > UNIFORM_BYTES:
            self._uniforms.append(bytearray())
        self._supplies.reserve(uniform_buffers=len(self._uniforms))
        span = Span(buffers[len(self._uniforms) - 1], len(self._uniforms[-1]), len(words))
        self._uniforms[-1] += words
        return span

    def _group(self, shader: Shader, spans: tuple[Span, ...]) -> Any:
        if (group := self._supplies.groups.get((shader, spans))) is not None:
            return group
        entries = [
            {"binding": number, "resource": {"buffer": buffer, "offset": start, "size": nbytes}}
            for number, (buffer, start, nbytes) in enumerate(spans)
        ]
        with self._gpu.using(f"binding the arguments of {shader.name}"):
            group = self._gpu.device.create_bind_group(layout=shader.layout, entries=entries)
        is_passing = any(span.buffer in self._scratch for span in spans)
        return group if is_passing else self._supplies.groups.put((shader, spans), group)

    def submit(self) -> None:
        with _lock, self._gpu.using(f"running {', '.join(self._kernels) or 'a copy'}"):
            commands, queue = self.encoder().finish(), self._gpu.device.queue
            for buffer, words in zip(self._supplies.uniforms, self._uniforms, strict=False):
                queue.write_buffer(buffer, 0, words)
            queue.submit([commands])
