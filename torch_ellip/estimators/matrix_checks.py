"""Checks of sample matrices, at O(p²) each: a screen of a whole block, and then the details.

A ``tolerance`` of None asks only that the matrices be finite.
"""

import torch
from torch import Tensor

from ..linalg.basics import all_finite, diagonal, identity_like, real_entries, trace
from ..linalg.defects import asymmetry, correlation, excess_products, skew_probe
from ..linalg.factor import cholesky, failed
from ..linalg.rows import dot_rows
from ..solver.failures import Status
from .samples import block_size
from .scratch import Scratch

# Up to this size a whole Cholesky factorization costs no more than the O(p²) checks.
_FACTORIZED_SIZE = 4
# Products of smaller entries would underflow.
_SMALLEST_ENTRY = 1e-150


def _lifted_factor(x: Tensor, diagonals: Tensor, tolerance: float) -> Tensor:
    lifted = x.clone()
    diagonal(lifted).copy_(diagonals * (1 + x.shape[-1] * tolerance))
    return cholesky(lifted)


@torch.inference_mode()
def looks_sound(
    block: Tensor, diagonals: Tensor, tolerance: float | None, scratch: Scratch
) -> bool:
    """Whether ``(B, K, p, p)`` needs no closer look. False does not prove a fault."""
    if tolerance is None or not block.numel():
        return all_finite(block)
    p, least = block.shape[-1], diagonals.amin(-1)
    probe = skew_probe(p, block.dtype, block.device)
    skew = dot_rows(probe.view(1, 1, -1), real_entries(block).view(1, -1, len(probe)))
    margins = [
        (skew.view_as(least).abs_() / least).amax() - tolerance,
        _SMALLEST_ENTRY - least.amin(),
    ]
    length = max(1, block_size(block.device) // len(probe))
    for x, own in zip(block.flatten(0, 1).split(length), diagonals.flatten(0, 1).split(length)):
        if p <= _FACTORIZED_SIZE:
            margins.append(-_lifted_factor(x, own, tolerance)[:, -1, -1].real.amin())
        else:
            margins.append(
                excess_products(x, own, tolerance, scratch.out("squares", x.real, True)).amax()
            )
    return float(torch.stack(margins).amax()) <= 0 and all_finite(diagonals)


def matrix_statuses(block: Tensor, tolerance: float | None) -> Tensor:
    """A ``Status`` for each matrix."""
    statuses = torch.zeros(block.shape[:-2], dtype=torch.uint8, device=block.device)
    if tolerance is not None:
        unit, ones = correlation(block), diagonal(identity_like(block))
        positive = (trace(block) > 0) & (excess_products(unit, ones, tolerance).amax((-2, -1)) <= 0)
        if block.shape[-1] <= _FACTORIZED_SIZE:
            positive &= ~failed(_lifted_factor(unit, ones, tolerance))
        statuses.masked_fill_(~positive, Status.NOT_POSITIVE)
        statuses.masked_fill_(asymmetry(unit) > tolerance, Status.NOT_HERMITIAN)
    return statuses.masked_fill_(~real_entries(block).isfinite().all(-1), Status.NOT_FINITE)
