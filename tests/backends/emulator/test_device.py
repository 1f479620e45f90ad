"""The device EMU under whole programs, and faults planted in the kernels that they generate."""

import numpy as np
import pytest
from kernel_support import generated_kernels
from support import check, close, normal, run_python

from weftgrad import Context, Device, Tensor, Variable
from weftgrad.backends.emulator import backend, run_kernel
from weftgrad.backends.emulator.memory import DeviceMemory
from weftgrad.backends.emulator.targets import TARGETS
from weftgrad.codegen.passes import Options, lower
from weftgrad.errors import EmulationError
from weftgrad.ir.coordinates import flatten
from weftgrad.ir.dtype import int32
from weftgrad.ir.expr import TRUE, IndexValue, less, within
from weftgrad.ir.index import Lane, Var
from weftgrad.ir.kernel.asynchronous import Arrive, Await, AwaitProducts, AwaitStores
from weftgrad.ir.kernel.matrix import CUDA_TF32
from weftgrad.ir.kernel.parser import parse_kernel
from weftgrad.ir.kernel.statements import (
    Barrier,
    If,
    Load,
    Loop,
    MatrixMultiply,
    Shuffle,
    Space,
    Store,
    WarpShuffle,
    statements_in,
)
from weftgrad.ir.node import find, substitute
from weftgrad.ir.plan import Access, Execute, Memory
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.programs import compile_program
from weftgrad.runtime.run import run

GPUS = [name for name, target in TARGETS.items() if target.threads]


def whole_numbers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


# ---- The back end ----


def test_tf32_is_there_only_from_sm_80_on_and_only_if_allowed():
    for name, target in TARGETS.items():
        for allowed in (0, 1):
            with Context(EMU_TARGET=name, ALLOW_TF32=allowed):
                more = (CUDA_TF32,) if allowed and name in ("sm_80", "sm_90") else ()
                assert Device["EMU"].target.matrix == (*target.matrix, *more)


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if target.matrix])
def test_a_matmul_is_exact(name):
    dtype = TARGETS[name].matrix[0].dtype.name
    a, b = whole_numbers(70, 40, dtype=dtype), whole_numbers(40, 50, dtype=dtype)
    with Context(DEV="EMU", EMU_TARGET=name):
        check(Tensor(a) @ Tensor(b), a @ b)


def test_only_its_own_live_addresses_are_valid():
    memory, host = DeviceMemory(), np.zeros(8, np.uint8)
    foreign, _kept = DeviceMemory().allocate(8)
    freed, _ = memory.allocate(8)
    address, _ = memory.allocate(8)
    for wrong in (host.ctypes.data, foreign, freed):
        with pytest.raises(EmulationError, match="is not an address in this emulated device"):
            memory.download(source=wrong, to=host.data)
    with pytest.raises(EmulationError, match="8 bytes at offset 1 do not fit in a block of 8"):
        memory.upload(source=host.data, to=address + 1)


def test_a_tensor_too_large_to_emulate_is_refused():
    with pytest.raises(MemoryError, match=r"cannot allocate .* on EMU"):
        Tensor.ones(1 << 28, device="EMU").contiguous().realize()


def test_a_copy_keeps_what_is_undefined():
    memory = DeviceMemory()
    (source, _kept), (to, block) = memory.allocate(4), memory.allocate(4)
    memory.upload(source=memoryview(b"ab"), to=source)
    memory.upload(source=memoryview(b"wxyz"), to=to)
    memory.copy(source=source, to=to, nbytes=4)
    assert (block.data.tobytes(), block.undefined.tolist()) == (b"ab\xff\xff", [0, 0, 1, 1])


FILL = "def fill(y: int32[4], n: int[0, 4]):\n t: block[4]\n y[t, t - n < 0] = int32(5)"
NEGATE = "def negate(x: int32[4], y: int32[4]):\n t: block[4]\n y[t] = neg(x[t])"


@pytest.mark.parametrize("debug", [0, 2])
@pytest.mark.parametrize("through", [0, 1], ids=["a result", "a temporary"])
def test_what_an_earlier_run_left_is_undefined(through, debug):
    device, kernels = Device["EMU"], [parse_kernel(FILL), parse_kernel(NEGATE)]
    programs = [compile_program(kernel, device, Options()) for kernel in kernels]
    middle, out = Access(through, 0, 16, True), Access(0, 0, 16, True)
    steps = [Execute("EMU", (middle,), 0, (0,)), Execute("EMU", (middle, out), 1)]
    plan = Executable(programs, steps, Memory(("EMU", "EMU"), (16,), (64,), (0,)), [Var("n", 0, 4)])
    with Context(DEBUG=debug):
        run(plan, regions := plan.allocate(plan.footprint((4,))), (4,))
        regions.pop().read_into((result := np.zeros(4, np.int32)).view(np.uint8).data)
        assert result.tolist() == [-5] * 4
        with pytest.raises(EmulationError, match="negate, task 0, thread 3: an uninitialised"):
            run(plan, plan.allocate(plan.footprint((3,))), (3,))


def test_programs_run_from_the_disk_cache(tmp_path):
    source = """
        import numpy as np
        from weftgrad import Tensor
        from weftgrad.backends.emulator.backend import EmulatorBackend
        if {}:
            del EmulatorBackend.compile
        x = Tensor(np.arange(1024, dtype=np.float16).reshape(32, 32) % 7 / 8)
        print((x @ x).softmax().sum(0).tolist())"""
    first, second = (
        run_python(source.format(cached), DEV="EMU", XDG_CACHE_HOME=tmp_path)
        for cached in (False, True)
    )
    assert first == second
    assert sum(map(float, first.strip("[]\n").split(","))) == pytest.approx(32, abs=0.1)


@pytest.mark.parametrize("name", ["rdna3", "amx"])
def test_parsed_kernels_give_the_same_results(name, monkeypatch):
    monkeypatch.setattr(backend, "_kernel_of", lambda code: parse_kernel(code.source))
    a, n = normal(24, 17), Variable("n", 1, 24).bind(19)

    def program():
        x = Tensor(a)
        return (x[:n].sin().T @ x[:n]).cumsum(0).sort(1)[0][Tensor([3, 1, 3])].numpy()

    with Context(DEV="EMU", EMU_TARGET=name):
        got = program()
    close(got, program())


# ---- Faults planted in generated kernels ----

NOTHING = If(TRUE, ())
LOCKSTEP = [name for name in GPUS if not TARGETS[name].threads.has_warpgroups]
PROGRAMS = {
    "matmul": lambda x: x(40, 80, dtype="float16") @ x(80, 48, dtype="float16"),
    "long matmul": lambda x: x(512, 328, dtype="float16") @ x(328, 512, dtype="float16"),
    "attention": lambda x: Tensor.scaled_dot_product_attention(
        *(x(5, length, 16, dtype="float16") for length in (16, 400, 400))
    ),
    "transpose": lambda x: x(45, 70).T.contiguous(),
    "long rows": lambda x: x(3, 1001).softmax(1),
    "scan": lambda x: x(3, 701).cumsum(1),
}


class Generated:
    """The first kernel of a program, on inputs that stand for any."""

    def __init__(self, program, target):
        self.target = TARGETS[target]
        tensor = PROGRAMS[program](lambda *shape, **kind: Tensor(whole_numbers(*shape, **kind)))
        self.kernel = lower(generated_kernels(tensor, self.target)[0], self.target, Options())
        self.right = self.run({})

    def run(self, changes):
        arrays = [whole_numbers(b.size, dtype=b.dtype.name) for b in self.kernel.arguments]
        run_kernel(substitute(self.kernel, changes), self.target, arrays)
        return [array.tobytes() for array in arrays]

    def statements(self, kind):
        return list(dict.fromkeys(s for s in statements_in(self.kernel.body) if type(s) is kind))

    def must_stop(self, changes, message):
        assert changes
        with pytest.raises(EmulationError, match=f"^{self.kernel.name}, task .*({message})"):
            self.run(changes)


@pytest.mark.parametrize("target", ["sm_80", "cdna3", "intel"])
@pytest.mark.parametrize("program", ["matmul", "transpose", "long rows", "scan"])
def test_planted_faults_stop_a_generated_kernel(program, target):
    generated = Generated(program, target)
    kernel, barriers = generated.kernel, generated.statements(Barrier)
    generated.must_stop(dict.fromkeys(barriers, NOTHING), "a race")
    thread = next(var for var, extent in kernel.block if extent > 1)
    generated.must_stop({b: If(less(thread, 1), (b,)) for b in barriers}, "only some")

    loads = [load for load in find(Load, kernel) if load.buffer.space is Space.GLOBAL]
    for step in (1, -1):
        shifted = {load: load.replace(offset=load.offset + step) for load in loads}
        generated.must_stop(shifted, "out of bounds")

    stores = generated.statements(Store)
    dropped = {store: NOTHING for store in stores if store.buffer.space is Space.SHARED}
    if program == "transpose":  # It only copies, so the damage shows in its result.
        assert generated.run(dropped) != generated.right
    else:
        generated.must_stop(dropped, "uninitialised")
    results = [store for store in stores if store.buffer.space is Space.GLOBAL]
    generated.must_stop({s: s.replace(offset=s.offset // 64) for s in results}, "value differs")


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("kind", [Await, Arrive, AwaitProducts, AwaitStores])
@pytest.mark.parametrize("program", ["long matmul", "attention"])
def test_the_waits_of_a_generated_hopper_kernel_are_needed(program, kind):
    """One may be dropped only where another does its work too."""
    generated = Generated(program, "sm_90")
    statements = generated.statements(kind)
    if (program, kind) == ("attention", AwaitStores):
        statements.remove(spare := AwaitStores(1))
        generated.run({spare: NOTHING})
    assert statements
    causes = "deadlock|wrong byte count" if kind is Arrive else "missing wait|uninitialised value"
    for statement in statements:
        generated.must_stop({statement: NOTHING}, causes)


@pytest.mark.parametrize("target", LOCKSTEP)
def test_each_barrier_of_a_generated_matmul_is_needed(target):
    generated = Generated("matmul", target)
    loops = [loop for loop in generated.statements(Loop) if find(MatrixMultiply, loop)]
    places = [(x, i) for x in loops for i, s in enumerate(x.body) if isinstance(s, Barrier)]
    assert places
    for loop, i in places:
        generated.must_stop({loop: loop.replace(body=loop.body[:i] + loop.body[i + 1 :])}, "a race")


@pytest.mark.parametrize("target", LOCKSTEP)
def test_a_swapped_lane_in_a_generated_matmul_is_caught(target):
    """Lanes 0 and 1 trade their parts of A. Where lanes repeat each other, that alone stops it."""
    generated = Generated("matmul", target)
    warp = generated.target.threads.warp
    variables, extents = zip(*generated.kernel.block, strict=True)
    lane = IndexValue.make(flatten(variables, extents) % warp, int32)
    partner = (lane < 2).where(lane ^ 1, lane)

    def swapped(x):
        result = x
        for e in range(count := x.shape[0]):
            moved = WarpShuffle(Shuffle(x, x, (e,)), partner)
            result = within(Lane(count), e, e + 1).where(moved, result)
        return result

    changes = {mma: mma.replace(a=swapped(mma.a)) for mma in find(MatrixMultiply, generated.kernel)}
    if target == "rdna3":
        generated.must_stop(changes, "its copy of A")
    else:
        assert generated.run(changes) != generated.right
