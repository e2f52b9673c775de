"""The running centre of batch normalization, which no single batch can move far."""

import math

import torch
from torch import Tensor

from ..linalg.basics import congruence, factor_logdet, hermitian, trace
from ..linalg.factor import cholesky, invert_lower, unwhiten
from ..linalg.fusion import fused

# How far from the running centre a batch may lie, before any has shown what is usual.
FIRST_REACH = 1.0
_LEAST_REACH = 0.05
_MARGIN = 1.5


@fused(2, 0, 2, 0)
def followed(
    running: Tensor, reach: Tensor, frame: Tensor, count: Tensor, momentum: float
) -> tuple[Tensor, Tensor]:
    """The running centre and reach after batch number ``count``, whose whitener is ``frame``.

    A batch beyond the reach is left out. The reach follows the batches' distances, but at most
    doubles at each, so a change that lasts is soon within it.
    """
    center, factor = unwhiten(frame), cholesky(hermitian(running))
    if momentum == 1:
        return center, reach
    rate = momentum / -(count * math.log1p(-momentum)).expm1()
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
