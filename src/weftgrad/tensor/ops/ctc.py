"""The loss of connectionist temporal classification (Graves and others, 2006)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import int32
from weftgrad.lazy.checks import BAD_CLASS
from weftgrad.lazy.sizes import at_least, same_shape
from weftgrad.tensor.loops import scanned

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class CtcMixin:
    def ctc_loss(
        self: Tensor,
        targets: Tensor,
        input_lengths: Any,
        target_lengths: Any,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> Tensor:
        """Of log-probabilities (time, batch, classes), against padded or concatenated targets.

        "mean" first divides each loss by its target's length. A target that cannot fit its input
        costs infinity, or with `zero_infinity`, nothing.
        """
        given = [self._tensor(x) for x in (targets, input_lengths, target_lengths)]
        if self.ndim == 2:  # One example, with no batch axis.
            one = given[0].reshape(1, given[0]._numel()), given[1].flatten(), given[2].flatten()
            return self.unsqueeze(1).ctc_loss(*one, blank, reduction, zero_infinity).reshape(())
        if not all(x.dtype.is_int for x in given):
            raise DTypeError(f"ctc_loss takes integers, not {[x.dtype for x in given]}")
        targets, frames, lengths = given
        fits = all(same_shape(x._shape, self._shape[1:2]) for x in (frames, lengths))
        is_padded = targets.ndim == 2 and same_shape(targets._shape[:1], frames._shape)
        if self.ndim != 3 or not fits or not (is_padded or targets.ndim == 1):
            shapes = ", ".join(str(x._shape) for x in given)
            raise ShapeError(
                f"targets and lengths of {shapes} do not fit log-probabilities of {self._shape}"
            )
        time, batch, classes = self._shape
        if blank < 0 or at_least(blank, classes):
            raise ShapeError(f"the blank, {blank}, is not one of {classes} classes")

        frames = frames._checked(time + 1, message="an input length of {index} is out of bounds")
        ends = lengths if is_padded else lengths.cumsum(0)
        is_bad = (lengths < 0) | (ends > targets._shape[-1])
        lengths = lengths._refused_if(is_bad, "the length of target {index} is out of bounds")
        if not is_padded:  # A target that is longer than the input cannot fit it anyway.
            width = time if at_least(targets._shape[0], time) else targets._shape[0]
            places = (ends - lengths).unsqueeze(1) + self.arange(width)
            targets = targets._taken(0, places.flatten()).reshape(batch, width)
        is_given = self.arange(targets._shape[1]) < lengths.unsqueeze(1)
        targets = is_given.where(targets, blank)._checked(classes, message=BAD_CLASS)

        x, dtype = self._with_wide()
        losses = -x._alignments(targets.cast(int32), frames, lengths, blank)
        losses = losses.eq(math.inf).where(0, losses) if zero_infinity else losses
        losses = losses / lengths.maximum(1) if reduction == "mean" else losses
        return losses._reduced(reduction, dtype)

    def _alignments(
        self: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int
    ) -> Tensor:
        """The forward algorithm, in logarithms. Its states are labels and the blanks between."""
        time, batch, _ = self._shape
        count = 2 * targets._shape[1] + 1
        labels = targets.unsqueeze(2).pad((1, 0), value=blank).flatten(1).pad((0, 1), value=blank)
        may_skip = labels.ne(labels.pad((2, 0), value=blank)[:, :count])  # Over a blank.
        state = self.arange(count)

        def advance(emitted: Tensor, t: Tensor, paths: Tensor) -> list[Tensor]:
            behind = paths.pad((2, 0), value=-math.inf)
            total = paths.logaddexp(behind[:, 1:-1])
            total = total.logaddexp(may_skip.where(behind[:, :-2], -math.inf))
            return [(t < frames).unsqueeze(1).where(total + emitted, paths)]

        start = state.eq(0).where(
            self.zeros(batch, count, dtype=self.dtype, device=self.device), -math.inf
        )
        emitted = self._taken(2, labels.expand(time, batch, count))
        (paths,) = scanned([emitted, self.arange(time)], advance, start)
        last = 2 * lengths.unsqueeze(1)
        ends = [state.eq(last - i).where(paths, -math.inf).max(1) for i in (0, 1)]
        return ends[0].logaddexp(ends[1])
