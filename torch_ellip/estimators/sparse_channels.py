"""Channels that hold one value most of the time, such as a trigger or a loose electrode.

A robust estimate takes their other values for outliers, and their variance for nearly 0. So they
are left out of the choice of the weights, and then get their covariances under those weights.
"""

import torch
from torch import Tensor

from ..linalg.basics import diagonal, exactly_centred, hermitian, real_product

# Only a channel whose robust variance is below this share of its plain one is looked at.
_SUSPECT = 0.25


def filler(samples: Tensor) -> Tensor:
    """Bounded values in general position, of variance ½, for ``(..., times, channels)``."""
    ramp = torch.arange(samples.shape[-2:].numel(), device=samples.device)
    return ramp.view(samples.shape[-2:]).to(samples.real.dtype).square().sin()


def sparse_channels(samples: Tensor, scatter: Tensor, variances: Tensor) -> Tensor | None:
    """Flags ``(..., channels)``, or None if there are none. A trial keeps at least one channel."""
    suspect = ~(diagonal(scatter) > _SUSPECT * variances) & (variances > 0)
    if not suspect.any():
        return None
    values = samples.mT[suspect]
    usual = values.gather(-1, values.real.median(-1, keepdim=True).indices)
    sparse = suspect.index_put((suspect,), 2 * (values == usual).sum(-1) > values.shape[-1])
    sparse &= ((variances > 0) & ~sparse).any(-1, keepdim=True)
    return sparse if sparse.any() else None


def weighted_covariance(samples: Tensor, weights: Tensor | None, is_centred: bool) -> Tensor:
    shares = torch.ones_like(samples.real[..., :1]) if weights is None else weights.unsqueeze(-1)
    shares = shares / shares.sum(-2, keepdim=True)
    if not is_centred:
        samples = exactly_centred(samples, -2)
        samples = samples - (shares * samples).sum(-2, keepdim=True)
    return hermitian((shares * samples).mT @ samples.conj())


def on_the_scale_of(covariance: Tensor, scatter: Tensor, sparse: Tensor) -> Tensor:
    """Rescale so that the other channels' variances match the scatter's, on average."""
    own = diagonal(covariance)
    usable = ~sparse & (own > 0)
    ratios = diagonal(scatter) / own.masked_fill(~usable, 1) * usable
    return covariance * (ratios.sum(-1) / usable.sum(-1).clamp_min(1))[..., None, None]


def plain_variances(samples: Tensor, is_centred: bool) -> Tensor:
    """Exactly 0 for a constant channel."""
    offsets = samples if is_centred else samples - samples[..., :1, :]
    squares = real_product(offsets, offsets).mean(-2)
    return squares if is_centred else squares - offsets.mean(-2).abs().square()
