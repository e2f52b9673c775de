"""How fits inside a network give a finite answer for singular input.

A problem that fails is fitted again with just enough shrinkage to lift its null space clear of
rounding. Its channels are first brought to one scale, or that shrinkage would swamp the small ones.
"""

from typing import Any

import torch
from torch import Tensor

# Multiples of the least shrinkage, for matrices that passed through half precision and are
# indefinite by more than their dtype's rounding, and for equations that it leaves nearly flat.
ESCALATION = (1.0, 1e2, 1e3, 1e4, 1e7)


def least_shrinkage(failed: Tensor, shrinkage: Any, like: Tensor, factor: float = 1.0) -> Any:
    if isinstance(shrinkage, str):
        return shrinkage
    least = max(32 * like.shape[-1] * torch.finfo(like.dtype).eps, 1e-8)
    return (failed.double() * min(factor * least, 0.5)).clamp_min(shrinkage)


def channel_scales(variances: Tensor, failed: Tensor, shrinkage: Any) -> Tensor:
    """1 where the fit succeeded or the user chose a shrinkage, whose target must not change."""
    chosen = True if isinstance(shrinkage, str) else shrinkage > 0
    usable = variances.isfinite() & (variances > 0)
    least = variances.masked_fill(~usable, torch.inf).amin(-1, keepdim=True).nan_to_num(posinf=1)
    scales = torch.where(usable, variances, least).sqrt()
    return scales.masked_fill((~failed | chosen).unsqueeze(-1), 1)


def outer(scales: Tensor) -> Tensor:
    return scales.unsqueeze(-1) * scales.unsqueeze(-2)
