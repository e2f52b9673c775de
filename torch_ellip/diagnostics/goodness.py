"""Whether matrices follow the law that was fitted to them."""

import torch
from torch import Tensor

from .._arrays import (
    as_tensor,
    double_dtype,
)
from .._typing import ArrayLike
from ..distributions import EllipticalWishart
from ..errors import InputError, first
from ..estimators import WishartFit, fit_wishart
from .common import TestResult, family_of
from .outliers import tail_probabilities

_RESAMPLED_ENTRIES = 2**23


def _anderson_darling(S: Tensor, fit: WishartFit) -> Tensor:
    u = torch.stack(tail_probabilities(S, fit)).sort(-1).values.clamp(1e-15, 1 - 1e-15)
    odd = 2 * torch.arange(u.shape[-1], device=u.device) + 1
    return (-u.shape[-1] - (odd * (u.log() + (-u.flip(-1)).log1p())).mean(-1)).nansum(0)


@torch.no_grad()
def goodness_of_fit(S: ArrayLike, fit: WishartFit, resamples: int = 199) -> TestResult:
    """Test that the matrices to which ``fit`` was made follow the fitted law.

    The statistic adds the Anderson-Darling statistics of the two ``tail_probabilities``. Its
    p-value comes from refitting ``resamples`` simulated sets, with torch's global generator.

    Example:
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> bool(te.diagnostics.goodness_of_fit(S, te.fit_wishart(S, 10)).p_value < 0.01)
        True
    """
    S = as_tensor(S, "S")
    statistic = _anderson_darling(S, fit)
    count = S.shape[-3]
    if resamples < 1 or ((fit.count - count).abs() > 1e-3 * count).any():
        raise InputError("This needs resamples ≥ 1, and the matrices of an unweighted fit.")
    if (unusable := ~fit.converged | (fit.n <= S.shape[-1] - 1)).any():
        raise InputError(
            f"{first('fit', unusable)} failed, or has n ≤ p − 1, so it has no law to simulate. "
            "Test the other problems alone."
        )
    center = fit.center.to(double_dtype(fit.center.dtype))
    law = EllipticalWishart(fit.n, center, family_of(fit))
    family = law.family.replace(**{name: None for name in fit.estimated if name != "n"})
    n = None if "n" in fit.estimated else fit.n
    size = max(1, _RESAMPLED_ENTRIES // (count * center.numel()))
    larger, usable = torch.ones_like(statistic), torch.ones_like(statistic)
    for done in range(0, resamples, size):
        draws = law.sample((min(size, resamples - done), count)).movedim(1, -3)
        refit = fit_wishart(draws, n, family, shrinkage=fit.shrinkage, tol=1e-5, on_failure="mask")
        larger += (refit.converged & (_anderson_darling(draws, refit) >= statistic)).sum(0)
        usable += refit.converged.sum(0)
    return TestResult(statistic, larger / usable)
