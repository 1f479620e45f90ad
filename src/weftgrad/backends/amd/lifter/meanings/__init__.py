"""Each instruction's semantics. A module has a family, and importing it fills the table."""

from weftgrad.backends.amd.lifter.meanings import (  # noqa: F401
    buffers,
    comparisons,
    control,
    conversions,
    division,
    floats,
    integers,
    lanes,
    matrix,
    memory,
    packed,
    scalars,
)
from weftgrad.backends.amd.lifter.meanings.table import meaning_of

__all__ = ["meaning_of"]
