"""The running statistics of batch normalization, which no single batch can move far."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._arrays import double_dtype
from ..linalg.basics import congruence, factor_logdet, hermitian, trace
from ..linalg.factor import cholesky, invert_lower, unwhiten
from ..linalg.fusion import fused

# How far from the running centre a batch may lie, before any has shown what is usual.
FIRST_REACH = 1.0
_LEAST_REACH = 0.05
_MARGIN = 1.5
# One batch's log dispersion counts as at most this far from the running one.
_DISPERSION_REACH = 0.5


def _rate(count: Tensor, momentum: float) -> Tensor:
    """That of a debiased average, so that the first batch sets it."""
    return momentum / -(count * math.log1p(-momentum)).expm1()


@fused(2, 0, 2, 0)
def _followed(
    running: Tensor, reach: Tensor, frame: Tensor, count: Tensor, momentum: float | None
) -> tuple[Tensor, Tensor]:
    """The running centre and reach after batch number ``count``, whose whitener is ``frame``.

    A batch beyond the reach is left out. The reach follows the batches' distances, but at most
    doubles at each, so a change that lasts is soon within it.
    """
    center, factor = unwhiten(frame), cholesky(hermitian(running))
    if momentum == 1:
        return center, reach
    if momentum is None:
        # No batch is left out, or their order would matter.
        share = (1 / count)[..., None, None]
        return running * (1 - share) + center * share, reach
    rate = _rate(count, momentum)
    ends = factor_logdet(factor) - factor_logdet(frame)
    # Near 0 this is the affine-invariant distance, and it needs no decomposition.
    distance = (
        (8 * factor_logdet(cholesky(hermitian(running + center) / 2)) - 4 * ends).abs().sqrt()
    )
    # An arithmetic mean would be slow to fall, so a smaller size is averaged in its logarithm.
    size = (trace(congruence(invert_lower(factor), center)) / center.shape[-1]).clamp_max(1)
    fall = (rate * size.log()).exp()
    mean = (
        running * ((1 - rate) * fall)[..., None, None]
        + center * (rate * fall / size)[..., None, None]
    )
    mean = torch.where((distance <= reach)[..., None, None], mean, running)
    wanted = (_MARGIN * distance).nan_to_num(torch.inf, torch.inf).clamp(reach / 2, 2 * reach)
    restart = count == 1
    reach = torch.where(restart, reach, wanted.clamp_min(_LEAST_REACH))
    return torch.where(restart[..., None, None], center, mean), reach


class Running(NamedTuple):
    """Of one domain, or with a row for each."""

    center: Tensor
    reach: Tensor
    batches: Tensor
    log_dispersion: Tensor

    @classmethod
    def fresh(cls, identity: Tensor, *shape: int) -> Self:
        zeros = identity.real.new_zeros(shape)
        return cls(identity.repeat(*shape, 1, 1), zeros + FIRST_REACH, zeros.long(), zeros)

    @torch.no_grad()
    def after_center(self, frame: Tensor, empty: Tensor | None, momentum: float | None) -> Self:
        """After a batch whose centre has this whitener, unless it is ``empty``."""
        wide, count = double_dtype(frame.dtype), self.batches + 1
        state = self.center.to(wide), self.reach.double(), frame.to(wide), count.double()
        center, reach = _followed(*state, momentum)
        if empty is not None:
            center = torch.where(empty[..., None, None], self.center, center)
            reach, count = torch.where(empty, self.reach, reach), count - empty.long()
        return self._replace(center=center.to(self.center.dtype), reach=reach, batches=count)

    @torch.no_grad()
    def after_dispersion(self, found: Tensor, momentum: float | None) -> Self:
        """After a batch of this log dispersion, which is NaN if it has none."""
        step = (found - self.log_dispersion).nan_to_num(0)
        if momentum is None:
            step = step / self.batches.clamp_min(1)
        elif momentum != 1:
            bounded = step.clamp(-_DISPERSION_REACH, _DISPERSION_REACH)
            step = torch.where(self.batches > 1, _rate(self.batches, momentum) * bounded, step)
        return self._replace(log_dispersion=self.log_dispersion + step)
