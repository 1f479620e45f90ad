"""Internal. Lazy evaluation: the layer between Tensor and the compiler. It knows no Tensor.

    Tensor -> cell (mutable: Storage or ViewCell) -> Record (immutable) -> buffer, once computed

Read in this order:

- `record.py`: the expression graph, which is also autograd's tape.
- `storage.py`: in-place writes and views, over those immutable records.
- `realize.py`, `plans.py` and `graphs.py`: computing records, through a cache of compiled plans.
- `sizes.py`, `families.py` and `unification.py`: sizes that change between calls.
- `autograd/`: the backward pass. `writes.py` says how an in-place write looks to it, and
  `history.py` how long the tape is kept.
- `control/`: loops and branches, whose bodies are records too.
- `tracing.py`: what the JIT and `vmap` collect while a function runs.
- `journal.py` (rollback), `snapshots.py` (shared memory) and `backlog.py` (memory bounds).

The other modules build the records of one kind of operation each.
"""
