"""The promises of a batch, checked on random programs by a small symbolic executor.

It knows nothing of the tracker. A byte holds the number of the step that wrote it last, and each
step must see what it would see in program order, however the queues are serviced.
"""

import random
from collections import defaultdict, deque

import pytest

from weftgrad.ir.plan import Access, Collective, Copy, Execute
from weftgrad.runtime.commands import (
    COMPUTE,
    COPY,
    TIMELINE,
    Batch,
    Counter,
    Queue,
    QueueBarrier,
    Signal,
    Timestamp,
    Wait,
)
from weftgrad.runtime.dependencies import Tracker
from weftgrad.runtime.scheduler import schedule

REGION_BYTES = 8


def random_access(rng, regions, written):
    access = Access(rng.choice(regions), 0, REGION_BYTES, written)
    while rng.random() < 0.6:  # Slices of slices.
        start = rng.randint(0, access.nbytes)
        access = access.part(start, rng.randint(0, access.nbytes - start))
    return access


def random_program(seed, names="ABCD"):
    """Steps, and each region's device. A device has two regions."""
    rng = random.Random(seed)
    names = names[: rng.randint(1, len(names))]
    devices, steps = [name for name in names for _ in range(2)], []
    for number in range(rng.randint(1, 24)):
        device = rng.choice(names)
        own = [i for i, name in enumerate(devices) if name == device]
        if rng.random() < 0.4:
            source = random_access(rng, range(len(devices)), False)
            steps.append(Copy(device, (source, random_access(rng, own, True))))
        else:
            accesses = [
                random_access(rng, own, rng.random() < 0.4) for _ in range(rng.randint(1, 3))
            ]
            steps.append(Execute(device, tuple(accesses), number))
    return steps, devices


def bytes_of(step, *written):
    accesses = [a for a in step.accesses if a.written in written]
    return {(a.region, i) for a in accesses for i in range(a.offset, a.offset + a.nbytes)}


def touched(step, devices):
    return {step.device, *(devices[access.region] for access in step.accesses)}


def conflict(a, b):
    reads, writes = bytes_of(b, False), bytes_of(b, True)
    return bytes_of(a, True) & (reads | writes) or bytes_of(a, False) & writes


class BrokenPromiseError(AssertionError):
    pass


def require(holds, promise):
    if not holds:
        raise BrokenPromiseError(promise)


class Machine:
    """Runs batches that were all submitted at once. A step starts, and ends some time later."""

    def __init__(self, batches, devices):
        self.devices, self.queues = devices, defaultdict(deque)
        self.counters, self.running, self.memory = defaultdict(int), defaultdict(list), {}
        self.expected, self.unfinished, self.rises = {}, defaultdict(set), defaultdict(int)
        self.earlier = {}  # For each step: how many batches each of its devices has before it.
        before, in_order = defaultdict(int), {}
        for b, batch in enumerate(batches):
            for i, (queue, command) in enumerate(batch.commands):
                if isinstance(command, Wait | Signal):
                    base = before[command.counter.device]
                    base <<= 32 * (command.counter.kind != TIMELINE)
                    command = type(command)(command.counter, base + command.value)
                elif isinstance(command, Execute | Copy):
                    self.expected[b, i] = {
                        x: in_order.get(x) for x in bytes_of(command, False, True)
                    }
                    in_order |= dict.fromkeys(bytes_of(command, True), (b, i))
                    self.earlier[b, i] = {d: before[d] for d in touched(command, devices)}
                    for device, count in self.earlier[b, i].items():
                        self.unfinished[device, count].add((b, i))
                self.queues[queue].append(((b, i), command))
            for device in batch.devices:
                before[device] += 1
        self.batches, self.final = before, in_order

    def can_start(self, queue):
        _, command = self.queues[queue][0]
        if isinstance(command, Wait):
            return self.counters[command.counter] >= command.value
        return isinstance(command, Execute | Copy) or not self.running[queue]

    def start(self, queue):
        name, command = self.queues[queue].popleft()
        if isinstance(command, Signal):
            counter, value = command.counter, command.value
            require(value > self.counters[counter], "a counter only rises")
            if counter.kind == TIMELINE:
                require(value == self.counters[counter] + 1, "a timeline rises by one")
                require(not self.unfinished[counter.device, value - 1], "after all its work")
                self.rises[counter.device] += 1
            self.counters[counter] = value
        elif isinstance(command, Execute | Copy):
            for device, count in self.earlier[name].items():
                require(self.counters[Counter(device, TIMELINE)] == count, "after the last batch")
            others = [other for steps in self.running.values() for _, other in steps]
            require(not any(conflict(command, other) for other in others), "no race")
            seen = {x: self.memory.get(x) for x in bytes_of(command, False, True)}
            require(seen == self.expected[name], "it finds what it would in program order")
            self.running[queue].append((name, command))

    def end(self, queue, position):
        name, step = self.running[queue].pop(position)
        self.memory |= dict.fromkeys(bytes_of(step, True), name)
        for device, count in self.earlier[name].items():
            self.unfinished[device, count].remove(name)

    def run(self, rng, starved=None):
        """`starved` is a queue that is serviced only when no other can go on."""
        eagerness = rng.choice([0.05, 1, 20])
        while any(self.queues.values()) or any(self.running.values()):
            moves = [(q, None) for q, left in self.queues.items() if left and self.can_start(q)]
            moves += [(q, i) for q, steps in self.running.items() for i in range(len(steps))]
            require(moves, "no deadlock")
            moves = [move for move in moves if move[0] != starved] or moves
            weights = [eagerness if position is None else 1 for _, position in moves]
            ((queue, position),) = rng.choices(moves, weights)
            self.start(queue) if position is None else self.end(queue, position)
        require(self.memory == self.final, "the result is that of program order")
        require(self.rises == self.batches, "each timeline rises once")


def batch_of(steps, devices, **options):
    (batch,) = schedule(steps, devices, dict.fromkeys(devices, "one family"), **options)
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("timed", [False, True])
def test_batches_keep_their_promises_under_any_order(timed):
    for seed in range(120):
        steps, devices = random_program(seed)
        rng, cut = random.Random(seed), len(steps) // 2
        parts = [steps, steps[:cut] or steps, steps[cut:], steps]
        batches = [batch_of(part, devices, timed=timed) for part in parts]
        assert [step for _, step in batches[0].steps] == steps
        for starved in (None, None, *{queue for queue, _ in batches[0].commands}):
            Machine(batches, devices).run(rng, starved)


def without(batch, position):
    return Batch(batch.devices, batch.commands[:position] + batch.commands[position + 1 :])


def is_caught(batches, devices):
    queues = list({queue for batch in batches for queue, _ in batch.commands})
    try:
        for attempt in range(400):
            Machine(batches, devices).run(random.Random(attempt), queues[attempt % len(queues)])
    except BrokenPromiseError:
        return True
    return False


@pytest.mark.parametrize("kind", [Wait, QueueBarrier, Signal])
def test_deleting_any_wait_barrier_or_signal_breaks_a_promise(kind):
    """So the executor can fail, and nothing in a batch is redundant."""
    deleted = 0
    for seed in range(25):
        steps, devices = random_program(seed, "ABC")
        batch = batch_of(steps[:10], devices)
        # The batch before leaves work on every queue, for a missing wait to run into.
        first = [Copy(name, (Access(i, 0, 0, False),) * 2) for i, name in enumerate(devices)]
        for position, (queue, command) in enumerate(batch.commands):
            if type(command) is kind and not is_safe_anyway(batch, position, queue):
                deleted += 1
                batches = [batch_of(first, devices), without(batch, position)]
                assert is_caught(batches, devices), (seed, position)
    assert deleted > 10


def is_safe_anyway(batch, position, queue):
    """On hardware like this executor, whose signals also hold up what follows on their queue."""
    before, after = batch.commands[:position], batch.commands[position + 1 :]
    match batch.commands[position][1]:
        case QueueBarrier():
            return any(its == queue and isinstance(command, Signal) for its, command in before)
        case Signal(counter):  # Without it, a wait only ends later.
            return any(isinstance(c, Signal) and c.counter == counter for _, c in after)
        case Wait(counter):
            return (queue.kind, counter) == (COMPUTE, Counter(queue.device, TIMELINE))


def test_a_step_waits_only_for_steps_that_it_shares_bytes_with():
    waits = 0
    for seed in range(200):
        batch = batch_of(*random_program(seed))
        steps = batch.steps
        for i, (queue, command) in enumerate(batch.commands):
            following = [
                c for q, c in batch.commands[i:] if q == queue and isinstance(c, Execute | Copy)
            ]
            if isinstance(command, Wait) and command.value and following:
                waits += 1
                assert conflict(steps[command.value - 1][1], following[0])
    assert waits > 200


def test_independent_shards_never_wait_for_each_other():
    steps = [
        Execute(name, (Access(i, 0, 8, True),), 0) for _ in range(3) for i, name in enumerate("AB")
    ]
    for queue, command in batch_of(steps, "AB").commands:
        assert not isinstance(command, Wait) or command == Wait(Counter(queue.device, TIMELINE), 0)


def test_a_copy_overlaps_the_kernels_that_do_not_need_it():
    made, other, copy = Access(0, 0, 8, True), Access(0, 8, 8, True), Access(1, 0, 8, True)
    steps = [Execute("A", (made,), 0), Copy("B", (made._replace(written=False), copy))]
    steps += [Execute("A", (other,), 1), Execute("B", (copy,), 2)]
    a, b, copies = Queue("A", COMPUTE), Queue("B", COMPUTE), Queue("B", COPY)
    assert batch_of(steps, "AB").commands == [
        (a, Wait(Counter("A", TIMELINE), 0)),
        (a, steps[0]),
        (a, Signal(a, 1)),
        (copies, Wait(a, 1)),
        (copies, Wait(Counter("B", TIMELINE), 0)),
        (copies, steps[1]),
        (copies, Signal(copies, 2)),
        (a, steps[2]),
        (b, Wait(copies, 2)),
        (b, steps[3]),
        (a, Wait(copies, 2)),
        (a, Signal(Counter("A", TIMELINE), 1)),
        (b, Signal(Counter("B", TIMELINE), 1)),
    ]


def test_what_no_queue_can_take_splits_the_batch():
    families, devices = {"A": "cpu", "B": "cpu", "G": "gpu", "E": None}, "ABGE"
    a, b, g, e = (Access(i, 0, 8, True) for i in range(4))
    steps = [Execute("A", (a,), 0), Copy("B", (a, b)), Execute("E", (e,), 0), Copy("G", (b, g))]
    steps += [Execute("G", (g,), 0), Execute("A", (a,), 0), Collective("A", (a, a), "int32", None)]
    found = [x.devices if isinstance(x, Batch) else x for x in schedule(steps, devices, families)]
    assert found == [("A", "B"), steps[2], steps[3], ("G",), ("A",), steps[6]]


def test_a_timed_batch_has_two_stamps_for_each_step():
    steps, devices = random_program(3)
    commands = [command for _, command in batch_of(steps, devices, timed=True).commands]
    places = [i for i, command in enumerate(commands) if isinstance(command, Execute | Copy)]
    assert commands.count(Timestamp()) == 2 * len(steps)
    assert all(commands[i - 1] == commands[i + 1] == Timestamp() for i in places)


def test_the_tracker_agrees_with_a_history_of_each_byte():
    for seed in range(300):
        tracker, writer, readers = Tracker(), {}, defaultdict(set)
        for number, step in enumerate(random_program(seed)[0]):
            reads, writes = bytes_of(step, False), bytes_of(step, True)
            wanted = {writer[x] for x in reads | writes if x in writer}
            wanted |= {reader for x in writes for reader in readers[x]}
            # With a queue to each step, none stands in for another.
            assert tracker.add(number, number, step.accesses) == {n: n for n in wanted}
            for x in reads:
                readers[x].add(number)
            for x in writes:
                writer[x], readers[x] = number, set()
