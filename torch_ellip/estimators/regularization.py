"""The default ε of the compound Gaussian fit, from the forms q at Tyler's joint estimate.

It uses only those forms, so the fit stays affine equivariant.
"""

import torch
from torch import Tensor

from .samples import Samples

_NEAREST = 3


def nearest_form(samples: Samples, forms: Tensor) -> Tensor:
    """The third smallest distinct form, or the largest if there are fewer. Repeats count once."""
    fixed = forms.detach()
    level = samples.least(fixed)
    for _ in range(_NEAREST - 1):
        above = samples.least(fixed.masked_fill(fixed <= level * (1 + 1e-6), torch.inf))
        level = torch.where(above.isfinite(), above, level)
    chosen = ((fixed - level).abs() <= 1e-6 * level).to(forms.dtype)
    return samples.mean(chosen * forms) / samples.mean(chosen)


def chosen_floor(samples: Samples, forms: Tensor) -> Tensor:
    return nearest_form(samples, forms)
