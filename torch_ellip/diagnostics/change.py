"""Whether two sets of matrices share a centre."""

from collections.abc import Callable
from typing import Any

import scipy.special
import torch
from torch import Tensor

from .._arrays import (
    as_tensor,
    broadcast_shapes,
    require_square,
)
from ..errors import InputError
from ..estimators import WishartFit, fit_wishart
from ..estimators.wishart import wishart_fit
from ..families import DensityGenerator, Tyler
from ..families.base import Parameter
from ..fitting.batch import Request
from ..fitting.samples import MatrixSamples
from ..fitting.settings import Settings
from ..linalg.basics import (
    field_size,
    hermitian_dimension,
)
from .common import TestResult, checked_matrices, chi2_survival, family_of, forms_and_logdet
from .misfits import fitted_misfit, misfits, solve_degrees

# Degrees of freedom at which the F law is χ².
_KNOWN = 1e9


def _sets(first: Any, second: Any) -> list[Tensor]:
    sets = [as_tensor(first, "first"), as_tensor(second, "second")]
    for matrices, name in zip(sets, ("first", "second")):
        require_square(matrices.shape, name)
    if min(x.ndim for x in sets) < 3 or sets[0].shape[-1] != sets[1].shape[-1]:
        raise InputError("Both sets must have shape (..., K, p, p), with the same p.")
    batch = broadcast_shapes(first=sets[0].shape[:-3], second=sets[1].shape[:-3])
    return [x.expand(*batch, *x.shape[-3:]) for x in sets]


def _shape_fit(S: Tensor, n: Parameter) -> WishartFit:
    """Tyler's weights give the likelihood of the shapes alone, whatever the sizes."""
    return wishart_fit(Request(MatrixSamples, "S", S, Tyler(), n), Settings())


def _degrees(sets: list[Tensor]) -> Tensor:
    """The n at which the shapes would scatter as they do about their own sets' centres.

    About a common centre, a change would pass for a small n.
    """
    c, p, counts = field_size(sets[0]), sets[0].shape[-1], [x.shape[-3] for x in sets]
    total: Any = 0
    for S in sets:
        fit = _shape_fit(S, float(p))
        total = total + misfits(checked_matrices(S, fit), fit)[1].sum(0)
    if p == 1 or not total.isfinite().all() or (total < 1e-9).any():
        raise InputError(
            "n cannot be estimated from matrices that are singular, or have one channel, or have "
            "one shape in each set. Pass n."
        )

    def mean(n: Tensor) -> Any:
        return sum(k * fitted_misfit(n, k, p, c) for k in counts)

    return solve_degrees(mean, total, p)


def _rank_statistic(sizes: Tensor, count: int) -> Tensor:
    """The square of Wilcoxon's standardized rank sum, for the first ``count`` of ``(K, ...)``."""
    sizes = sizes.movedim(0, -1).contiguous()
    ordered, total = sizes.sort(-1).values, sizes.shape[-1]
    # Sizes that differ only by rounding are ties.
    below, through = (torch.searchsorted(ordered, sizes * (1 + x)) for x in (-1e-6, 1e-6))
    ranks = (below + through - total).to(sizes.dtype)
    variance = ranks.square().sum(-1) * count * (total - count) / (total * (total - 1))
    return ranks[..., :count].sum(-1).square() / variance.clamp_min(1)


def _likelihood_ratio(
    sets: list[Tensor], common: WishartFit, fit: Callable[[Tensor, Tensor], WishartFit], log_h: Any
) -> tuple[Tensor, Tensor]:
    """The statistic, and the same with Box's correction for few degrees of freedom."""
    c, p, n = field_size(common.center), common.center.shape[-1], common.n.double()

    def log_likelihood(S: Tensor, fit: WishartFit) -> Tensor:
        q, logdet = forms_and_logdet(S, fit)
        return (log_h(q, c * p * n) - c * n / 2 * logdet).sum(0)

    gains, counts = [], [x.shape[-3] for x in sets]
    for S in sets:
        checked = checked_matrices(S, common)
        gains.append(log_likelihood(checked, fit(S, n)) - log_likelihood(checked, common))
    statistic = (2 * (gains[0] + gains[1])).clamp_min(0)
    constant = (2 * p * p - 1) / (6 * p) if c == 2 else (2 * p * p + 3 * p - 1) / (6 * (p + 1))
    return statistic, statistic * (
        1 - constant * (1 / counts[0] + 1 / counts[1] - 1 / sum(counts)) / n
    )


def _for_any_texture(sets: list[Tensor], both: Tensor, n: Parameter | None) -> TestResult:
    common, freedom = (
        _shape_fit(both, _degrees(sets) if n is None else n),
        hermitian_dimension(both) - 1,
    )
    sizes, _ = forms_and_logdet(checked_matrices(both, common), common)
    found = [chi2_survival(_rank_statistic(sizes, sets[0].shape[-3]), 1)]
    if freedom:
        _, ratio = _likelihood_ratio(sets, common, _shape_fit, lambda q, d: -d / 2 * q.log())
        # An estimated n makes the ratio an F statistic.
        within = freedom * (len(sizes) - 2) if n is None else _KNOWN
        value = scipy.special.fdtrc(freedom, within, ratio.clamp_min(0).numpy(force=True) / freedom)
        found.append(torch.as_tensor(value, device=ratio.device))
    statistic = -2 * torch.stack(found).clamp_min(1e-300).log().sum(0)
    return TestResult(statistic, chi2_survival(statistic, 2 * len(found)))


@torch.no_grad()
def change_test(
    first: Any, second: Any, n: Parameter | None, family: DensityGenerator | None = None
) -> TestResult:
    """Test that two sets ``(..., K, p, p)`` of sums of n outer products share a centre.

    By default each matrix may have a texture of any law, if both sets have the same. The statistic
    is Fisher's combination of a likelihood-ratio test of the shapes and a rank test of the sizes.
    A change of size alone then needs about eight matrices in each set to show.

    With a ``family`` it is that family's likelihood ratio, which is more powerful if the family is
    right, and raises false alarms if its tails are too light. Unknown parameters are estimated.
    """
    sets = _sets(first, second)
    both = torch.cat(sets, -3)
    if family is None:
        return _for_any_texture(sets, both, n)
    common = fit_wishart(both, n, family)
    known = family_of(common)
    statistic, corrected = _likelihood_ratio(
        sets, common, lambda S, n: fit_wishart(S, n, known), known.log_h
    )
    return TestResult(statistic, chi2_survival(corrected, hermitian_dimension(both)))
