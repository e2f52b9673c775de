"""Whether two sets of matrices share a centre."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import torch
from torch import Tensor

from .._arrays import (
    as_tensor,
    as_weights,
    broadcast_shapes,
    double_dtype,
    require_square,
)
from .._typing import ArrayLike
from ..errors import InputError
from ..errors import first as first_flagged
from ..estimators import WishartFit
from ..estimators.wishart import wishart_fit, wishart_request
from ..families import DensityGenerator, Family, Tyler
from ..families.base import Parameter
from ..fitting.settings import Settings, arguments_of
from ..linalg.basics import (
    field_size,
    hermitian_congruence,
    hermitian_dimension,
    identity_like,
    real_entries,
    trace,
)
from ..linalg.factor import whitener
from .common import TestResult, chi2_survival, family_of, forms_and_logdet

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


def _weights(given: Any, counts: list[int], device: torch.device) -> list[Tensor]:
    """Each set's, scaled to sum to its effective count."""
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not (is_pair and any(x is None or np.ndim(x) for x in given)):
        joined = given if given is None else as_weights(given, "sample_weight", sum(counts), device)
        given = (None, None) if joined is None else joined.split(counts, -1)
    found = [
        as_weights(np.ones(count) if own is None else own, "sample_weight", count, device)
        for own, count in zip(given, counts)
    ]
    return [x * (x.sum(-1, True) / x.square().sum(-1, True)).nan_to_num(0) for x in found]


class _Pair(NamedTuple):
    """Both sets in one, with the weights ``(2, ..., K)`` of each."""

    matrices: Tensor
    weights: Tensor
    settings: Settings

    def fit(self, weights: Tensor, n: Any, family: Family) -> WishartFit:
        """Tyler's weights give the likelihood of the shapes alone, whatever the sizes."""
        request = wishart_request("the sets", self.matrices, n, family, sample_weight=weights)
        return wishart_fit(request, self.settings)

    def forms(self, fit: WishartFit) -> tuple[Tensor, Tensor]:
        wide = self.matrices.to(double_dtype(self.matrices.dtype))
        q, logdet = forms_and_logdet(wide.movedim(-3, 0), fit)
        return q.movedim(0, -1), logdet.unsqueeze(-1)

    def dispersion_p_value(self, common: WishartFit) -> Tensor:
        """Box's F test that both sets' whitened shapes have one mean.

        It reads their spread from the sets, so it needs no law. NaN if they have no spread.
        """
        wide, counts = double_dtype(self.matrices.dtype), self.weights.sum(-1)
        frame = whitener(common.center.to(wide)).unsqueeze(-3)
        shapes = hermitian_congruence(frame, self.matrices.to(wide))
        shapes, weights = (
            real_entries(shapes / trace(shapes)[..., None, None]),
            self.weights[..., None],
        )
        means, within = (
            (weights * shapes).sum(-2, True) / counts[..., None, None],
            counts.sum(0) - 2,
        )
        residuals = (weights.sqrt() * (shapes - means)).sum(0)
        is_tall = residuals.shape[-2] > residuals.shape[-1]
        gram = residuals.mT @ residuals if is_tall else residuals @ residuals.mT
        spread = trace(gram)
        spread = spread.masked_fill(spread < _NO_SPREAD, math.nan)
        between = (means[0] - means[1]).square().sum((-2, -1)) * counts.prod(0) / counts.sum(0)
        # Huynh and Feldt's count of the directions in which the shapes vary.
        seen = spread.square() / gram.square().sum((-2, -1))
        freedom = ((within + 1) * seen - 2 + 1e-6) / (within - seen).clamp_min(1e-12)
        freedom = freedom.clamp(1, hermitian_dimension(self.matrices) - 1)
        arguments = freedom, freedom * within, between * within / spread
        value = scipy.special.fdtrc(*(x.numpy(force=True) for x in arguments))
        return torch.as_tensor(value, device=shapes.device)

    def rank_statistic(self, sizes: Tensor) -> Tensor:
        """The square of Wilcoxon's standardized rank sum."""
        weights, counts, sizes = self.weights.sum(0), self.weights.sum(-1), sizes.contiguous()
        (ordered, order), total = sizes.sort(-1), counts.sum(0)
        reached = torch.nn.functional.pad(weights.gather(-1, order).cumsum(-1), (1, 0))
        # Sizes that differ only by rounding are ties.
        below, through = (
            reached.gather(-1, torch.searchsorted(ordered, sizes * (1 + x))) for x in (-1e-6, 1e-6)
        )
        ranks = below + through - total.unsqueeze(-1)
        variance = (weights * ranks.square()).sum(-1) * counts.prod(0) / (total * (total - 1))
        return (self.weights[0] * ranks).sum(-1).square() / variance.clamp_min(1)

    def likelihood_ratio(
        self, common: WishartFit, family: Family, log_h: Any
    ) -> tuple[Tensor, Tensor]:
        """The statistic, and the same with Box's correction for few degrees of freedom."""
        c, p, n = field_size(common.center), common.center.shape[-1], common.n.double()
        column = n.unsqueeze(-1)

        def log_likelihoods(fit: WishartFit) -> Tensor:
            q, logdet = self.forms(fit)
            terms = log_h(q.movedim(-1, 0), c * p * n).movedim(0, -1)
            return terms - c * column / 2 * logdet

        pooled, counts = log_likelihoods(common), self.weights.sum(-1)
        gains = (w * (log_likelihoods(self.fit(w, n, family)) - pooled) for w in self.weights)
        statistic = (2 * torch.add(*gains).sum(-1)).clamp_min(0)
        constant = (2 * p * p - 1) / (6 * p) if c == 2 else (2 * p * p + 3 * p - 1) / (6 * (p + 1))
        excess = counts.reciprocal().sum(0) - 1 / counts.sum(0)
        return statistic, statistic * (1 - constant * excess / n)

    def for_any_texture(self, n: Parameter | None) -> TestResult:
        p = self.matrices.shape[-1]
        common = self.fit(self.weights.sum(0), float(p) if n is None else n, Tyler())
        found = [chi2_survival(self.rank_statistic(self.forms(common)[0]), 1)]
        if freedom := hermitian_dimension(self.matrices) - 1:
            shape = self.dispersion_p_value(common)
            if n is not None:
                _, ratio = self.likelihood_ratio(common, Tyler(), lambda q, d: -d / 2 * q.log())
                # Real shapes vary more than their n says, and a few shapes say little of how much.
                shape = shape.fmax(chi2_survival(ratio, freedom))
            elif self.settings.on_failure == "raise" and shape.isnan().any():
                raise InputError(
                    "n cannot be estimated from sets that each have one shape. Pass n."
                )
            found.append(shape)
        # Sizes and shapes depend on each other in real data, which Bonferroni's rule allows.
        least = torch.stack(found).amin(0).masked_fill(~common.converged, math.nan)
        return TestResult(-2 * least.clamp_min(1e-300).log(), (len(found) * least).clamp_max(1))

    def under(self, n: Parameter | None, family: DensityGenerator) -> TestResult:
        common = self.fit(self.weights.sum(0), n, family)
        # A problem that is lost has no estimates, but must ride along.
        known = family_of(common).map(lambda x: x.nan_to_num(1))
        common = dataclasses.replace(common, n=common.n.nan_to_num(1))
        statistic, corrected = self.likelihood_ratio(common, known, known.log_h)
        return TestResult(statistic, chi2_survival(corrected, hermitian_dimension(self.matrices)))


@torch.no_grad()
def change_test(
    first: ArrayLike,
    second: ArrayLike,
    n: Parameter | None,
    family: DensityGenerator | None = None,
    *,
    sample_weight: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    on_failure: str = "raise",
) -> TestResult:
    """Test that two sets ``(..., K, p, p)`` of sums of n outer products share a centre.

    By default each matrix may have a texture of any law, if both sets have the same. The sizes get
    a rank test. The shapes are tested against their spread within the sets, or a Wishart's if n is
    given and that is larger. The statistic is −2·log of the smaller p-value. A change of size alone
    needs about eight matrices in each set to show.

    Args:
        family: use its likelihood ratio, which is more powerful if the family is right, and raises
            false alarms if its tails are too light. Unknown parameters are estimated.
        sample_weight: a pair, one for each set; or one array, the first set's and then the
            second's. A matrix of weight 0 may hold anything.
        on_failure: "mask" gives NaN for a problem that cannot be tested, and does not raise.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> bool(te.diagnostics.change_test(C[:20], 3 * C[20:], 20).p_value < 1e-4)
        True
    """
    sets, settings = (
        _sets(first, second),
        Settings(on_failure=on_failure, arguments=arguments_of(change_test)),
    )
    counts, both = [x.shape[-3] for x in sets], torch.cat(sets, -3)
    own = _weights(sample_weight, counts, both.device)
    shapes = {"the first weights": own[0].shape[:-1], "the second": own[1].shape[:-1]}
    batch = broadcast_shapes(sets=both.shape[:-3], **shapes)
    pads = (0, counts[1]), (counts[0], 0)
    weights = torch.stack([torch.nn.functional.pad(*x).expand(*batch, -1) for x in zip(own, pads)])
    both = torch.where(weights.any(0)[..., None, None], both, identity_like(both))
    empty = (weights == 0).all(-1).any(0)
    if on_failure == "raise" and empty.any():
        raise InputError(
            f"A set of {first_flagged('the sets', empty)} has no matrix of positive weight. "
            'Give it one, or pass on_failure="mask".'
        )
    pair = _Pair(both, weights, settings)
    found = pair.for_any_texture(n) if family is None else pair.under(n, family)
    return TestResult(*(x.masked_fill(empty, math.nan) for x in found))
