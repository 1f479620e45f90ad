"""Random draws that need sorting: permutations, and samples by weight."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import float64, int64
from weftgrad.lazy.sizes import at_least
from weftgrad.tensor.arguments import to_int
from weftgrad.tensor.promotion import DTypeLike, dtypes, to_dtype

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class SamplingMixin:
    @classmethod
    def randperm(
        cls: type[Tensor],
        n: int,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """0 to n - 1 in random order: the order that sorts n random 64-bit keys."""
        wanted = to_dtype(dtype or dtypes.default_int)
        if to_int(n) - 1 > wanted.max:
            raise OverflowError(f"randperm up to {n} does not fit {wanted}")
        keys = cls.randint(n, low=int(int64.min), high=2**63, dtype=int64, device=device)
        return cls._create(keys.argsort()._value.cast(wanted), keys.device, **options)

    def multinomial(self: Tensor, num_samples: int = 1, replacement: bool = False) -> Tensor:
        """Draws positions along the last axis, in proportion to these weights.

        Weights that cannot give that many draws raise, when the result is computed.
        """
        count = to_int(num_samples)
        needed = 1 if replacement else count
        if self.ndim not in (1, 2) or count < 1 or not at_least(self._shape[-1], needed):
            how = "with" if replacement else "without"
            raise ShapeError(f"cannot draw {count} {how} replacement by weights of {self._shape}")
        weights = self.detach().cast(float64)._checked_weights(needed)
        if replacement:
            bounds = weights.cumsum(-1)
            draws = self.rand(*self._shape[:-1], count, dtype=float64, device=self.device)
            return bounds.searchsorted(draws * bounds[..., -1:], right=True)
        # The exponential race (Gumbel top-k): the largest weight / Exp(1) are a weighted sample.
        speeds = (weights > 0).where(weights / -weights.rand_like().log(), -1)
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count)[1]

    def _checked_weights(self: Tensor, needed: int) -> Tensor:
        """Checks the weights. An invalid row becomes uniform, so that the draws stay in range."""
        is_bad = (~((self >= 0) & (self < math.inf))).any(-1, keepdim=True)
        is_sparse = (self > 0).sum(-1, keepdim=True) < needed
        weights = (is_bad | is_sparse).where(1, self)
        weights = weights._refused_if(
            is_bad, "multinomial's weights must be finite and not negative"
        )
        too_few = f"multinomial's weights need at least {needed} above 0 in each row"
        return weights._refused_if(is_sparse, too_few)
