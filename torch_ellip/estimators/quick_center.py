"""The centre of ``fit_center`` in a few plain steps, for a layer that needs it at every batch.

The steps are differentiated as they are, so the gradient is exact though the centre is not.
"""

import math

import torch
from torch import Tensor

from ..fitting.samples.saturated import odds, terms
from ..linalg.basics import field_size, frobenius_inner, hermitian, identity_like, product, trace
from ..linalg.defects import condition, singular_condition
from ..linalg.factor import cholesky, invert_lower, whitener
from ..linalg.fusion import fused
from ..solver.collective import Ranks
from .groups import Groups
from .sizes import typical_size

# A step whose log eigenvalues have this root mean square leaves about a quarter of it.
ROUGH = 0.02


@fused(2, 0)
def _over_trace(x: Tensor, share: Tensor) -> Tensor:
    return x / trace(x)[..., None, None] * share[..., None, None]


@fused(2)
def _start(mean: Tensor) -> Tensor:
    """NaN for a mean that is close to singular."""
    factor = cholesky(hermitian(mean))
    inverse = invert_lower(factor)
    sound = (
        condition(factor.detach(), inverse.detach())
        < singular_condition(mean.dtype, mean.shape[-1]) / 8
    )
    return inverse.masked_fill(~sound[..., None, None], torch.nan)


@fused(2, 2, 0)
def _step(frame: Tensor, resolvents: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The next whitener, which keeps the sizes, and the step's length."""
    target, p = odds(resolvents, weights), frame.shape[-1]
    target = target * (p / trace(target))[..., None, None]
    change = target.detach() - identity_like(target)
    return product(whitener(target), frame), (frobenius_inner(change, change) / p).sqrt()


def quick_whitener(
    matrices: Tensor, groups: Groups, settled: float = ROUGH, share: Tensor | None = None
) -> Tensor | None:
    """Of each set ``(..., K, p, p)``, in its precision. None if one needs the engine."""
    if share is None:
        ones = matrices.real.new_ones(matrices.shape[:-2])
        share = ones / groups.each(groups.total(ones))
    frame = _start(groups.total(_over_trace(matrices, share), 2))
    # Steps that do not halve each time are better left to the engine.
    for _ in range(2 + math.ceil(-math.log2(settled))):
        found = terms(matrices, groups.each(frame, 2), share)
        sums = groups.total(found.resolvents, 2), groups.total(found.weights)
        frame, length = _step(frame, *sums)
        if (moved := float(length.max())) < settled:
            fixed = matrices.shape[-1], field_size(matrices), Ranks()
            size = typical_size(found.sizes, found.spreads, groups.rows(share), *fixed)
            return frame * size.rsqrt().unsqueeze(-1)
        if math.isnan(moved):
            break
    return None
