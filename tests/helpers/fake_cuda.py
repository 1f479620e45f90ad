"""A strict fake of NVIDIA's driver, which the real `cuda-bindings` load in place of libcuda.

It sees only what the C interface passes. Queued work runs as late as the rules allow, so a missing
wait shows. Kernels run from their source, compiled for the host. Device addresses are not host
addresses. Whatever the driver would refuse, or leaves undefined, is noted in `violations`.
"""

# ruff: noqa: N802

import bisect
import ctypes
import itertools
import re
import struct
import threading
from collections import Counter, deque
from ctypes import c_float, c_int, c_uint, c_uint64
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import cuda_on_host
import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings._internal import driver as loader

Status = cu.CUresult
LEGACY_STREAM = 1
PLAIN_SHARED_BYTES = 48 << 10
SOURCES = {}  # Of each image that has been compiled from a rendered kernel.
_ENTRIES = {}
_handles = itertools.count(0x10_0000, 16)


class RefusedError(Exception):
    """A failure that a correct program may meet."""


def require(holds, violation):
    if not holds:
        raise AssertionError(violation)


def entry(signature):
    """A function of the driver. Its arguments are (i)nt, (u)nsigned, or (p)ointers and sizes."""

    def register(method):
        def run(*arguments):
            driver = FakeDriver.current
            if driver is not None:
                return driver.dispatch(method, arguments)
            if method.__name__ == "cuGetErrorString":
                return method(None, *arguments) or 0
            return int(Status.CUDA_ERROR_NO_DEVICE)

        kinds = [{"i": c_int, "u": c_uint, "p": c_uint64}[letter] for letter in signature]
        _ENTRIES[method.__name__] = ctypes.CFUNCTYPE(c_int, *kinds)(run)
        return method

    return register


@ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, c_uint64)
def _find_entry(name, out):
    found = _ENTRIES.get(name.decode())
    put(out, ctypes.cast(found, ctypes.c_void_p).value if found else 0)
    return 0


@cache
def install():
    """For good: the bindings look their functions up once. Between tests there is no device."""
    library = ctypes.CDLL(
        cuda_on_host.build("""extern "C" {
            int (*find)(const char*, void**);
            int cuGetProcAddress_v2(const char* name, void** out) { return find(name, out); }
        }""")
    )
    put(ctypes.addressof(c_uint64.in_dll(library, "find")), _address_of(_find_entry))
    loaded = SimpleNamespace(_handle_uint=library._handle)
    with mock.patch.object(loader, "load_nvidia_dynamic_lib", lambda name: loaded):
        cu.cuInit(0)


def _address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def word_at(address):
    return c_uint64.from_address(address).value


@cache
def _description(status):
    return ctypes.create_string_buffer(f"status {status}".encode())


@dataclass(eq=False)
class Card:
    capability: int = 90
    total_bytes: int = 1 << 30
    most_shared_bytes: int = 99 << 10
    context: int = 0
    fault: Status | None = None  # Once a kernel has faulted, every call fails.
    is_stuck: bool = False  # Its work never ends.
    blocks: dict = field(default_factory=dict)  # Arrays, by device address.
    peers: set = field(default_factory=set)

    def __post_init__(self):
        self.legacy = Stream(self)

    def attributes(self):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.capability % 10,
            "WARP_SIZE": 32,
            "MAX_THREADS_PER_BLOCK": 1024,
            "MAX_GRID_DIM_X": 2**31 - 1,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.most_shared_bytes,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": self.most_shared_bytes + 1024,
            "MULTIPROCESSOR_COUNT": 4,
            "L2_CACHE_SIZE": 4 << 20,
        }

    def bytes_at(self, address, nbytes=None):
        """By default, all up to the end of the allocation."""
        starts = list(self.blocks)
        start = starts[bisect.bisect(starts, address) - 1] if starts else None
        inside = starts and start <= address <= start + len(self.blocks[start]) - (nbytes or 0)
        require(inside, f"{nbytes} bytes at {address:#x} are not allocated on this device")
        return self.blocks[start][address - start :][:nbytes]


@dataclass(eq=False)
class Stream:
    card: Card
    queue: deque = field(default_factory=deque)


@dataclass
class Launch:
    function: int
    grid: tuple
    block: tuple
    shared_bytes: int
    arguments: list  # The bytes of each.


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []


def _aligned_garbage(nbytes):
    block = np.full(nbytes + 256, 0xFF, np.uint8)
    return block[-block.ctypes.data % 256 :][:nbytes]


class FakeDriver:
    current = None

    def __init__(self, *cards, version=13000):
        self.cards, self.version, self.started = cards or (Card(), Card()), version, False
        self.calls, self.violations = Counter(), []
        self.failures = {}  # A status for the next call of each name.
        self.faults, self.launches, self.waits = [], [], []
        self.objects, self.pinned, self.has_refused = {}, {}, False
        self.thread, self.lock = _Thread(), threading.RLock()
        self._next_address = 1 << 60

    def dispatch(self, method, arguments):
        name = method.__name__
        with self.lock:
            self.calls[name] += 1
            try:
                require(self.started or name in ("cuInit", "cuGetErrorString"), "not started")
                if name in self.failures:
                    self.has_refused = True
                    raise RefusedError(self.failures.pop(name))
                method(self, *arguments)
            except RefusedError as refusal:
                return int(refusal.args[0])
            except BaseException as error:  # Nothing can be raised through C.
                self.violations.append(f"{name}: {error!r}")
                return int(Status.CUDA_ERROR_INVALID_VALUE)
        return 0

    @property
    def card(self):
        require(self.thread.contexts, "no context is current")
        if (card := self.thread.contexts[-1]).fault:
            raise RefusedError(card.fault)
        return card

    def create(self, out, kind, **fields):
        self.objects[handle := next(_handles)] = SimpleNamespace(
            kind=kind, card=self.card, **fields
        )
        put(out, handle)
        return handle

    def find(self, handle, kind):
        card, found = self.card, self.objects.get(handle)
        require(found and found.kind == kind, f"{handle:#x} is not a live {kind}")
        require(found.card is card, f"this {kind} belongs to another context")
        return found

    def destroy(self, handle, kind):
        self.find(handle, kind)
        del self.objects[handle]

    def count(self, kind):
        return sum(found.kind == kind for found in self.objects.values())

    def stream(self, handle):
        return self.card.legacy if handle == LEGACY_STREAM else self.find(handle, "stream").stream

    def enqueue(self, stream, work):
        self.stream(stream).queue.append(work)

    def drain(self, stream, last=None):
        """Runs a stream, or only as far as `last`. Others run only as far as it waits for them."""
        self.thread.contexts.append(stream.card)
        try:
            while stream.queue and (last is None or last in stream.queue):
                if stream.card.is_stuck:
                    raise RefusedError(Status.CUDA_ERROR_NOT_READY)
                stream.queue[0]()
                stream.queue.popleft()
                if stream.card.fault:
                    raise RefusedError(stream.card.fault)
        finally:
            self.thread.contexts.pop()

    def finish(self):
        streams = [found.stream for found in self.objects.values() if found.kind == "stream"]
        for card in self.cards:
            if not card.fault and not card.is_stuck:
                self.drain(card.legacy)
        if not any(card.fault or card.is_stuck for card in self.cards) and not self.has_refused:
            require(not any(s.queue for s in streams), "no default stream waits for a copy")

    # ---- Devices and contexts ----

    @entry("u")
    def cuInit(self, flags):
        require(flags == 0, "flags must be 0")
        self.started = True

    @entry("ip")
    def cuGetErrorString(self, status, out):
        put(out, ctypes.addressof(_description(status)))

    @entry("p")
    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    @entry("p")
    def cuDeviceGetCount(self, out):
        put(out, len(self.cards), c_int)

    @entry("pi")
    def cuDeviceGet(self, out, index):
        require(0 <= index < len(self.cards), "no such device")
        put(out, index, c_int)

    @entry("pii")
    def cuDeviceGetName(self, out, size, device):
        name = f"Fake GPU {device}\0".encode()
        ctypes.memmove(out, name, min(size, len(name)))

    @entry("pi")
    def cuDeviceGetUuid(self, out, device):
        ctypes.memmove(out, bytes([device]) * 16, 16)

    @entry("pi")
    def cuDeviceTotalMem(self, out, device):
        put(out, self.cards[device].total_bytes)

    @entry("pii")
    def cuDeviceGetAttribute(self, out, which, device):
        name = cu.CUdevice_attribute(which).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        put(out, self.cards[device].attributes()[name], c_int)

    @entry("pi")
    def cuDevicePrimaryCtxRetain(self, out, device):
        card = self.cards[device]
        card.context = card.context or next(_handles)
        put(out, card.context)

    @entry("p")
    def cuCtxPushCurrent(self, context):
        (card,) = [card for card in self.cards if context and card.context == context]
        self.thread.contexts.append(card)

    @entry("p")
    def cuCtxPopCurrent(self, out):
        put(out, self.thread.contexts.pop().context)

    # ---- Memory ----

    @entry("pp")
    def cuMemAlloc(self, out, nbytes):
        card = self.card
        require(nbytes > 0, "an allocation cannot be empty")
        if nbytes + sum(map(len, card.blocks.values())) > card.total_bytes:
            raise RefusedError(Status.CUDA_ERROR_OUT_OF_MEMORY)
        card.blocks[self._next_address] = _aligned_garbage(nbytes)
        put(out, self._next_address)
        self._next_address += nbytes + -nbytes % 256 + 4096

    @entry("p")
    def cuMemFree(self, address):
        del self.card.blocks[address]  # It need not wait, so queued work would find it gone.

    @entry("ppu")
    def cuMemHostAlloc(self, out, nbytes, flags):
        block = _aligned_garbage(nbytes)
        self.pinned[block.ctypes.data] = block, self.card
        put(out, block.ctypes.data)

    def pinned_at(self, address, nbytes):
        for start, (block, card) in self.pinned.items():
            if card is self.card and start <= address <= start + len(block) - nbytes:
                return block[address - start :][:nbytes]
        raise AssertionError(f"{nbytes} bytes at {address:#x} are not pinned")

    @entry("pppp")
    def cuMemcpyHtoDAsync(self, to, source, nbytes, stream):
        self.card.bytes_at(to, nbytes)
        promised = self.pinned_at(source, nbytes).copy()

        def work():
            unchanged = np.array_equal(self.pinned_at(source, nbytes), promised)
            require(unchanged, "pinned memory changed while a copy from it was in flight")
            self.card.bytes_at(to, nbytes)[:] = promised

        self.enqueue(stream, work)

    @entry("pppp")
    def cuMemcpyDtoHAsync(self, to, source, nbytes, stream):
        card, pinned = self.card, self.pinned_at(to, nbytes)
        card.bytes_at(source, nbytes)
        self.enqueue(stream, lambda: np.copyto(pinned, card.bytes_at(source, nbytes)))

    @entry("pppp")
    def cuMemcpyDtoDAsync(self, to, source, nbytes, stream):
        at = self.card.bytes_at
        require(not np.shares_memory(at(to, nbytes), at(source, nbytes)), "the copy overlaps")
        self.enqueue(stream, lambda: np.copyto(at(to, nbytes), at(source, nbytes)))

    @entry("pii")
    def cuDeviceCanAccessPeer(self, out, device, peer):
        put(out, device != peer, c_int)

    @entry("pu")
    def cuCtxEnablePeerAccess(self, context, flags):
        if context in self.card.peers:
            raise RefusedError(Status.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        self.card.peers.add(context)

    @entry("pppppp")
    def cuMemcpyPeerAsync(self, to, its_context, source, sources_context, nbytes, stream):
        cards = {card.context: card for card in self.cards}
        into, out_of = cards[its_context].bytes_at, cards[sources_context].bytes_at
        into(to, nbytes), out_of(source, nbytes)
        self.enqueue(stream, lambda: np.copyto(into(to, nbytes), out_of(source, nbytes)))

    # ---- Waiting ----

    @entry("pu")
    def cuStreamCreate(self, out, flags):
        require(flags == 1, "a blocking stream would take turns with the default one")
        self.create(out, "stream", stream=Stream(self.card))

    @entry("p")
    def cuStreamQuery(self, stream):
        self.drain(self.stream(stream))

    @entry("pu")
    def cuEventCreate(self, out, flags):
        timed = not flags & int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.create(out, "event", timed=timed, mark=None, time=None)

    @entry("p")
    def cuEventDestroy(self, handle):
        self.destroy(handle, "event")

    @entry("pp")
    def cuEventRecord(self, handle, stream):
        event = self.find(handle, "event")
        event.time, event.mark = None, lambda: setattr(event, "time", len(self.launches))
        event.stream = self.stream(stream)
        self.enqueue(stream, event.mark)

    @entry("p")
    def cuEventQuery(self, handle):
        if (event := self.find(handle, "event")).mark:
            self.drain(event.stream, event.mark)

    @entry("ppp")
    def cuEventElapsedTime(self, out, *handles):
        """A kernel takes a quarter of a millisecond."""
        start, end = events = [self.find(handle, "event") for handle in handles]
        require(all(e.timed and e.time is not None for e in events), "an event has no time")
        put(out, (end.time - start.time) / 4, c_float)

    @entry("ppu")
    def cuStreamWaitEvent(self, stream, handle, flags):
        """For another library's stream, notes how much queued work it waits for."""
        event = self.objects[handle]  # It may be another context's.
        require(event.mark, "this event has not been recorded, so nothing would wait")
        if stream == LEGACY_STREAM or stream in self.objects:
            self.enqueue(stream, partial(self.drain, event.stream, event.mark))
        else:
            self.waits.append((stream, event.stream.queue.index(event.mark)))

    # ---- Kernels ----

    @entry("pp")
    def cuModuleLoadData(self, out, address):
        if ctypes.string_at(address, 4) != b"\x7fELF":
            image = ctypes.string_at(address)
            if not (target := re.search(rb"\.target sm_(\d+)", image)):
                raise RefusedError(Status.CUDA_ERROR_INVALID_IMAGE)
            require(int(target[1]) <= self.card.capability, "this PTX is for a later card")
        else:  # The tables of segments and of sections come last.
            header = struct.unpack("<32xQQI2xHHHH2x", ctypes.string_at(address, 64))
            size = max(header[0] + header[3] * header[4], header[1] + header[5] * header[6])
            image = ctypes.string_at(address, size)
            require(header[2] >> 8 & 0xFF == self.card.capability, "this is another card's cubin")
        self.create(out, "module", image=image)

    @entry("p")
    def cuModuleUnload(self, handle):
        self.destroy(handle, "module")

    @entry("ppp")
    def cuModuleGetFunction(self, out, module, name):
        image, name = self.find(module, "module").image, ctypes.string_at(name)
        declared = re.search(rb"\.entry " + name + rb"\(([^)]*)\)", image)
        if not declared and b"\0.text." + name + b"\0" not in image:
            raise RefusedError(Status.CUDA_ERROR_NOT_FOUND)
        if source := SOURCES.get(image):
            most_threads, _, kinds = cuda_on_host.heading_of(source)
            sizes = [128 if kind == "TensorMap" else 8 for kind in kinds]
        else:  # Ready-made code is not run. Its launches are noted.
            widths = re.findall(rb"\.param \.\w(\d+)", declared[1]) if declared else []
            most_threads, sizes = 1024, [int(bits) // 8 for bits in widths]
        facts = {"source": source, "sizes": sizes, "most_threads": most_threads}
        self.create(out, "function", module=module, most_shared=PLAIN_SHARED_BYTES, **facts)

    @entry("pii")
    def cuFuncSetAttribute(self, handle, which, value):
        require(cu.CUfunction_attribute(which).name.endswith("DYNAMIC_SHARED_SIZE_BYTES"), which)
        if value > self.card.most_shared_bytes:
            raise RefusedError(Status.CUDA_ERROR_INVALID_VALUE)
        self.find(handle, "function").most_shared = value

    @entry("piupppppiiii")
    def cuTensorMapEncodeTiled(self, out, dtype, rank, address, *rest):
        """With the limits that cuda.h lists."""
        shape, strides, box, steps = (
            list((kind * count).from_address(array))
            for array, kind, count in zip(
                rest,
                (c_uint64, c_uint64, c_uint, c_uint),
                (rank, rank - 1, rank, rank),
                strict=False,
            )
        )
        strides.insert(0, 2)
        require(
            cu.CUtensorMapDataType(dtype).name.endswith("16") and steps == [1] * rank, "unmodelled"
        )
        require(cu.CUtensorMapSwizzle(rest[5]).name.endswith("_128B"), "another swizzle")
        require(rest[4] == rest[7] == 0, "an interleave, or NaN outside the tensor")
        require(1 <= rank <= 5 and all(0 < n <= 2**32 for n in shape), "a bad shape")
        require(not any(x % 16 for x in (address, *strides[1:])), "not aligned to 16 bytes")
        require(all(strides[i + 1] >= shape[i] * strides[i] for i in range(rank - 1)), "overlaps")
        require(all(0 < n <= 256 for n in box) and box[0] == 64, "a bad box")
        self.card.bytes_at(
            address, 2 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        )
        fields = (x for part in (shape, strides, box) for x in (*part, *[0] * (5 - rank)))
        ctypes.memmove(out, struct.pack("12Q5H22x", address, rank, *fields), 128)

    def read_launch(self, handle, sizes, parameters, extra):
        """Copies the arguments, as the driver does during the call."""
        function, grid, block = self.find(handle, "function"), sizes[:3], sizes[3:6]
        self.find(function.module, "module")
        require(not extra and min(*grid, *block) > 0, "a launch cannot be empty")
        require(grid[0] < 2**31 and max(grid[1:]) < 2**16, "the grid is too large")
        require(np.prod(block) <= function.most_threads and block[2] <= 64, "too many threads")
        require(sizes[6] <= function.most_shared, "this much shared memory was not asked for")
        places = [(word_at(parameters + 8 * i), size) for i, size in enumerate(function.sizes)]
        return Launch(handle, grid, block, sizes[6], [ctypes.string_at(*at) for at in places])

    def execute(self, launch):
        function = self.find(launch.function, "function")
        self.find(function.module, "module")
        self.launches.append(launch)
        if function.source is None:
            return
        require(launch.grid[1:] == launch.block[1:] == (1, 1), "rendered kernels have one axis")
        words, ranges, maps = [struct.unpack("q", raw[:8])[0] for raw in launch.arguments], [], []
        for i, kind in enumerate(cuda_on_host.heading_of(function.source)[2]):
            if kind.endswith("*"):
                require(words[i] % 16 == 0, f"argument {i} is not aligned")
                memory = self.card.bytes_at(words[i])
                words[i] = memory.ctypes.data
                ranges.append((words[i], len(memory)))
            elif kind == "TensorMap":
                maps.append(np.frombuffer(launch.arguments[i], np.uint64).copy())
                maps[-1][0] = self.card.bytes_at(words[i]).ctypes.data
                words[i] = maps[-1].ctypes.data
                ranges.append((words[i], 128))
        try:
            sizes = launch.grid[0], launch.block[0], launch.shared_bytes
            cuda_on_host.run(function.source, *sizes, words, ranges)
        except cuda_on_host.KernelFaultError as fault:
            self.faults.append(str(fault))
            self.card.fault = Status.CUDA_ERROR_ILLEGAL_ADDRESS

    @entry("puuuuuuuppp")
    def cuLaunchKernel(self, handle, *rest):
        launch = self.read_launch(handle, rest[:7], *rest[8:])
        self.enqueue(rest[7], lambda: self.execute(launch))

    # ---- Graphs ----

    def read_node(self, address):
        """CUDA_KERNEL_NODE_PARAMS_v2 of cuda.h."""
        fields = struct.unpack("P7IPPPP", ctypes.string_at(address, 72))
        return self.read_launch(fields[0], fields[1:8], *fields[8:10])

    @entry("pu")
    def cuGraphCreate(self, out, flags):
        self.create(out, "graph", nodes={}, after={})

    @entry("ppppp")
    def cuGraphAddKernelNode(self, out, handle, dependencies, count, parameters):
        graph, node = self.find(handle, "graph"), next(_handles)
        graph.after[node] = {word_at(dependencies + 8 * i) for i in range(count)}
        require(graph.after[node] <= graph.nodes.keys(), "a dependency is not in this graph")
        graph.nodes[node] = self.read_node(parameters)
        put(out, node)

    @entry("ppp")
    def cuGraphInstantiateWithFlags(self, out, handle, flags):
        graph, order = self.find(handle, "graph"), {}
        while waiting := [node for node in graph.nodes if node not in order]:
            # The latest that may run, so that a missing dependency shows.
            node = [node for node in waiting if graph.after[node] <= order.keys()][-1]
            order[node] = graph.nodes[node]
        self.create(out, "executable graph", nodes=order, graph=handle)

    @entry("ppp")
    def cuGraphExecKernelNodeSetParams(self, handle, node, parameters):
        executable = self.find(handle, "executable graph")
        require(node in self.find(executable.graph, "graph").nodes, "not a node of this graph")
        executable.nodes[node] = self.read_node(parameters)

    @entry("pp")
    def cuGraphLaunch(self, handle, stream):
        for launch in self.find(handle, "executable graph").nodes.values():
            self.enqueue(stream, lambda launch=launch: self.execute(launch))

    @entry("p")
    def cuGraphExecDestroy(self, handle):
        self.destroy(handle, "executable graph")

    @entry("p")
    def cuGraphDestroy(self, handle):
        self.destroy(handle, "graph")
