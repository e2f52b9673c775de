"""The typical size of sample covariances: robust, and right on average for Wishart matrices.

A Wishart's size is χ²(d)/d, whose cube root is nearly normal (Wilson and Hilferty). The estimate
centres those cube roots, under a bounded score. The shapes tell d, so nothing need be given.
"""

from typing import Any, cast

import torch
from torch import Tensor

from ..linalg.fusion import fused
from ..solver.collective import Ranks

# The score saturates at about this many standard deviations of a Wishart's cube root.
_WIDTH = 1.5
# Added to that variance, so that the equation has a slope however large d is.
_LEAST_VARIANCE = 1e-4
_STEPS_TO_A_CALL, _MOST_CALLS = 5, 30
_ALONE = Ranks()


def _sum(values: Tensor, ranks: Ranks) -> Tensor:
    return ranks.sum(values.sum(-1, keepdim=True))


def _newton(logs: Tensor, share: Tensor, variance: Tensor, root: Tensor, ranks: Ranks) -> Tensor:
    """The step in ``root``, the log of the cube root of the typical size."""
    roots, width = (logs - root).exp(), _WIDTH * (variance + _LEAST_VARIANCE).sqrt()
    z = (roots - 1 + variance) / width
    damping = (1 + z * z).rsqrt()
    weights = share * damping
    return width * _sum(weights * z, ranks) / _sum(weights * damping * damping * roots, ranks)


def _prepared(sizes: Tensor, spreads: Tensor, share: Tensor, p: int, c: int, ranks: Ranks) -> Any:
    """The logs of the cube roots, and a Wishart's variance of those roots, 2/9d."""
    spread = _sum(share * spreads, ranks)
    # The mean of tr(shape²)/p is (p + 1 + n)·p/(n·p + 2) if real, and (p + n)·p/(n·p + 1) if not.
    inverse_d = (spread - 1) / (p * (c * p + 2 - c) - 2 * spread) if p > 1 else 0 * spread
    return sizes.masked_fill(sizes <= 0, 1).log() / 3, inverse_d.clamp_min(0) * (2 / 9)


def _search(
    sizes: Tensor,
    spreads: Tensor,
    share: Tensor,
    root: Any,
    low: Any,
    high: Any,
    p: int,
    c: int,
    ranks: Ranks,
) -> tuple[Tensor, ...]:
    """Newton's steps, kept within a bracket."""
    logs, variance = _prepared(sizes, spreads, share, p, c, ranks)
    if root is None:
        root = _sum(share * logs, ranks)
        # By Chebyshev's inequality, most of the weight lies within this distance.
        reach = 3 * _sum(share * (logs - root).square(), ranks).sqrt() + 1
        low, high = root - reach, root + reach
    for _ in range(_STEPS_TO_A_CALL):
        step = _newton(logs, share, variance, root, ranks)
        low, high = torch.where(step > 0, root, low), torch.where(step < 0, root, high)
        root = torch.where(2 * step.abs() <= high - low, root + step, (low + high) / 2)
    return root, low, high, step.abs()


def _finish(
    sizes: Tensor, spreads: Tensor, share: Tensor, root: Tensor, p: int, c: int, ranks: Ranks
) -> Tensor:
    """One more step, which carries the gradient."""
    logs, variance = _prepared(sizes, spreads, share, p, c, ranks)
    return (3 * (root + _newton(logs, share, variance, root, ranks))).exp()


_FUSED = fused(1, 1, 1, 1, 1, 1)(_search), fused(1, 1, 1, 1)(_finish)


def typical_size(
    sizes: Tensor, spreads: Tensor, share: Tensor, p: int, c: int, ranks: Ranks
) -> Tensor:
    """``(..., 1)``, from each matrix's size, tr(shape²)/p and share, ``(..., K)``."""
    search, finish = _FUSED if ranks.size == 1 else (_search, _finish)
    fixed = p, c, _ALONE if ranks.size == 1 else ranks
    root = low = high = cast(Tensor, None)
    tolerance = torch.finfo(sizes.dtype).eps ** 0.6
    with torch.no_grad():
        for _ in range(_MOST_CALLS):
            root, low, high, step = search(sizes, spreads, share, root, low, high, *fixed)
            if not (step > tolerance).any():
                break
    return finish(sizes, spreads, share, root, *fixed)
