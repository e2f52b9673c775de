"""The default ε of the compound Gaussian fit, from the forms q at Tyler's joint estimate.

It uses only those forms, so the fit stays affine equivariant.
"""

import torch
from torch import Tensor

from ..fitting.samples.base import Population

_CANDIDATES = 12
# The largest candidate is this far, in log q, above the geometric mean: nearly Gaussian weights.
_HEADROOM = 2.0
# A soft minimum keeps ε differentiable, and averages candidates that the data cannot separate.
_SHARPNESS = 60.0


def nearest_form(samples: Population, forms: Tensor) -> Tensor:
    """The second smallest distinct form: the smallest may be 0, and repeats count once."""
    fixed = forms.detach()
    least = samples.least(fixed)
    level = samples.least(fixed.masked_fill(fixed <= least * (1 + 1e-6), torch.inf))
    level = torch.where(level.isfinite(), level, least)
    chosen = ((fixed - level).abs() <= 1e-6 * level).to(forms.dtype)
    return samples.mean(chosen * forms) / samples.mean(chosen)


def chosen_floor(samples: Population, forms: Tensor) -> Tensor:
    """The c·ε for which the location and the shape have the least estimated variance."""
    d = samples.c * samples.p
    nearest = nearest_form(samples, forms)
    relative = forms / nearest
    reach = samples.mean(relative.clamp_min(1).log()) + _HEADROOM
    steps = torch.linspace(0, 1, _CANDIDATES, dtype=forms.dtype, device=forms.device)
    log_floors = steps.view(-1, 1, 1) * reach
    floors = log_floors.exp()
    # With w = 1/(q + ε), the means of q·w, q·w² and (q·w)² follow from those of w and w².
    weight = samples.mean(relative, lambda part: (part + floors).reciprocal_())
    second = samples.mean(relative, lambda part: (part + floors).pow(-2))
    influence, product = 1 - floors * weight, weight - floors * second
    square = influence - floors * product
    # The sandwich variances of the two M-estimators.
    location = product / (weight - 2 / d * product).clamp_min(1e-6 * weight).square()
    shape = square / (influence - 2 / (d + 2) * square).square()
    preference = (-_SHARPNESS * (location * shape).log()).softmax(0)
    return nearest * (preference * log_floors).sum(0).exp()
