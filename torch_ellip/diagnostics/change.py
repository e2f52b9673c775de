"""Whether two sets of matrices share a centre."""

import math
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
    hermitian_congruence,
    hermitian_dimension,
    real_entries,
    trace,
)
from ..linalg.factor import whitener
from .common import TestResult, checked_matrices, chi2_survival, family_of, forms_and_logdet

# Shapes of unit trace whose squared differences sum to less differ by rounding.
_NO_SPREAD = 1e-11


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


def _dispersion_p_value(both: Tensor, count: int, common: WishartFit) -> Tensor:
    """Box's F test that the whitened shapes of the first ``count`` have the others' mean.

    It reads their spread from the sets, so it needs no law. NaN if they have no spread.
    """
    shapes = hermitian_congruence(whitener(common.center.to(both.dtype)), both)
    shapes = real_entries(shapes / trace(shapes)[..., None, None]).movedim(0, -2)
    parts, within = shapes.tensor_split([count], -2), len(both) - 2
    means = [x.mean(-2, keepdim=True) for x in parts]
    residuals = torch.cat([x - mean for x, mean in zip(parts, means)], -2)
    gram = residuals.mT @ residuals if within > shapes.shape[-1] else residuals @ residuals.mT
    spread = trace(gram)
    spread = spread.masked_fill(spread < _NO_SPREAD, math.nan)
    between = (means[0] - means[1]).square().sum((-2, -1)) * count * (1 - count / len(both))
    # Huynh and Feldt's count of the directions in which the shapes vary.
    seen = spread.square() / gram.square().sum((-2, -1))
    freedom = ((within + 1) * seen - 2 + 1e-6) / (within - seen).clamp_min(1e-12)
    freedom = freedom.clamp(1, hermitian_dimension(both) - 1)
    arguments = freedom, freedom * within, between * within / spread
    value = scipy.special.fdtrc(*(x.numpy(force=True) for x in arguments))
    return torch.as_tensor(value, device=both.device)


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
    common = _shape_fit(both, float(both.shape[-1]) if n is None else n)
    both, count = checked_matrices(both, common), sets[0].shape[-3]
    found = [chi2_survival(_rank_statistic(forms_and_logdet(both, common)[0], count), 1)]
    if freedom := hermitian_dimension(both) - 1:
        shape = _dispersion_p_value(both, count, common)
        if n is not None:
            _, ratio = _likelihood_ratio(sets, common, _shape_fit, lambda q, d: -d / 2 * q.log())
            # Real shapes vary more than their n says, and a few shapes say little of how much.
            shape = shape.fmax(chi2_survival(ratio, freedom))
        elif shape.isnan().any():
            raise InputError("n cannot be estimated from sets that each have one shape. Pass n.")
        found.append(shape)
    # Sizes and shapes depend on each other in real data, which Bonferroni's rule allows.
    least = torch.stack(found).amin(0)
    return TestResult(-2 * least.clamp_min(1e-300).log(), (len(found) * least).clamp_max(1))


@torch.no_grad()
def change_test(
    first: Any, second: Any, n: Parameter | None, family: DensityGenerator | None = None
) -> TestResult:
    """Test that two sets ``(..., K, p, p)`` of sums of n outer products share a centre.

    By default each matrix may have a texture of any law, if both sets have the same. The sizes get
    a rank test. The shapes are tested against their spread within the sets, or a Wishart's if n is
    given and that is larger. The statistic is −2·log of the smaller p-value. A change of size alone
    needs about eight matrices in each set to show.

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
