"""Whether a series of matrices has one centre throughout, and where it changes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_companion, as_tensor, as_weights, broadcast_shapes, double_dtype
from ..errors import InputError, first
from ..estimators.wishart import wishart_fit, wishart_request
from ..families import Family, Gaussian, Tyler
from ..families.base import Parameter, above
from ..fitting.settings import Settings
from ..linalg.basics import (
    diagonal,
    factor_logdet,
    field_size,
    hermitian_congruence,
    identity_like,
    trace,
)
from ..linalg.factor import cholesky, whitener


class ChangeResult(NamedTuple):
    """A ``statistic``, its ``p_value``, and the index of the first matrix after the ``change``."""

    statistic: Tensor
    p_value: Tensor
    change: Tensor


class _Law(NamedTuple):
    """A Wishart matrix of ``blocks`` independent blocks of ``size`` channels."""

    size: int
    blocks: Tensor
    c: int

    def cumulants(self, n: Tensor, order: int) -> Tensor:
        """Of −c·n·log det(S/n), for S a sum of n outer products; 0 for n = 0."""
        half = self.c * n.masked_fill(n == 0, self.size) / 2
        shifts = self.c / 2 * torch.arange(self.size, dtype=n.dtype, device=n.device)
        terms = (half.unsqueeze(-1) - shifts).polygamma(order - 1).sum(-1)
        # The limits for a large n cancel in every use, so they are left out here.
        terms = terms - self.size * (half.log(), 1 / half, -(half**-2))[order - 1]
        return (-self.c * n) ** order * terms * self.blocks


class _Series(NamedTuple):
    """Whitened sample covariances, their degrees of freedom, and which are diagonal."""

    matrices: Tensor
    counts: Tensor
    is_diagonal: Tensor
    textured: bool

    def cumulants(self, n: Tensor, order: int) -> Tensor:
        p, c, one = self.matrices.shape[-1], field_size(self.matrices), n.new_ones(())
        found = _Law(p, one, c).cumulants(n, order)
        found = torch.where(self.is_diagonal, _Law(1, p * one, c).cumulants(n, order), found)
        return found - _Law(1, one, c).cumulants(n * p, order) if self.textured else found

    def cost(self, means: Tensor, n: Tensor) -> Tensor:
        """−2 log likelihood, up to a constant, of n samples about their own covariance."""
        p, logdets = means.shape[-1], factor_logdet(cholesky(means))
        if self.textured:
            logdets = logdets - p * (trace(means) / p).log()
        return (field_size(means) * n * logdets).masked_fill(n == 0, 0)

    def likeliest_change(self) -> Tensor:
        """Each split's likelihood ratio is taken over its mean, which is larger near the ends."""
        sums, total = self.matrices * self.counts[..., None, None], self.counts.sum(-1, True)
        before = self.counts.cumsum(-1) - self.counts
        after = self.counts.flip(-1).cumsum(-1).flip(-1)
        earlier = torch.nn.functional.pad(sums, (0, 0, 0, 0, 1, -1)).cumsum(-3)
        gains = self.cost(sums.sum(-3, True) / total[..., None, None], total)
        for part, n in (earlier, before), (sums.flip(-3).cumsum(-3).flip(-3), after):
            gains = gains - self.cost(part / n[..., None, None], n)
        usual = self.cumulants(before, 1) + self.cumulants(after, 1) - self.cumulants(total, 1)
        possible = (self.counts > 0) & (before > 0)
        best = (gains / usual).nan_to_num(0).masked_fill(~possible, -torch.inf).argmax(-1)
        return best.masked_fill(~possible.any(-1), -1)


def _survival(statistic: Tensor, mean: Tensor, variance: Tensor, third: Tensor) -> Tensor:
    """Of the shifted gamma law that has these cumulants."""
    scale = third / (2 * variance)
    shape = variance / scale.square()
    value = torch.special.gammaincc(shape, ((statistic - mean) / scale + shape).clamp_min(0))
    return value.masked_fill(variance < 1e-9, 1)


@torch.no_grad()
def omnibus_test(
    S: Any,
    n: Parameter,
    family: Family = Gaussian(),
    *,
    sample_weight: Any = None,
    on_failure: str = "raise",
) -> ChangeResult:
    """Test that a series of sums of n outer products has one centre (Conradsen and others, 2016).

    The statistic is −2·log of the likelihood ratio against a centre for each date. Its p-value
    comes from its first three cumulants, so it holds for few looks and for long series. A series
    of diagonal matrices counts as independent channels. With fewer than two dates the p-value is
    1, and ``change`` is −1.

    Args:
        S: ``(..., T, p, p)``, each of full rank.
        n: the degrees of freedom. Real intensities of L complex looks have n = 2·L.
        family: ``Gaussian()``, or ``Tyler()`` to ignore each matrix's size, and so its texture.
        sample_weight: ``(..., T)``, 0 for a missing date, which may hold anything. A weight below
            the series' largest stands for that share of the n looks.
        on_failure: "mask" gives NaN for a series that holds a bad matrix, and does not raise.
    """
    if not (type(family) is Tyler or getattr(family, "weighs_alike", False)):
        raise InputError(f"family must be Gaussian() or Tyler(); got {family!r}.")
    if n is None:
        raise InputError("n is needed. fit_wishart(S, None).n estimates it where nothing changes.")
    S = as_tensor(S, "S")
    request = wishart_request("S", S, n, family)
    request.kind.check_shape(tuple(S.shape), "S")
    given = S.real.new_ones(S.shape[-3]) if sample_weight is None else sample_weight
    weights = as_weights(given, "sample_weight", S.shape[-3], S.device)
    n = as_companion(above(n, 0, "n", "positive"), "n", torch.float64, S.device)
    batch = broadcast_shapes(S=S.shape[:-3], sample_weight=weights.shape[:-1], n=n.shape)
    weights = (weights / weights.amax(-1, True).clamp_min(1e-300)).expand(*batch, -1)
    # A series with no dates has nothing to fit, and must not fail.
    absent, empty = weights == 0, (weights == 0).all(-1, True)
    S = torch.where(absent[..., None, None], identity_like(S), S)
    request = request._replace(data=S, sample_weight=weights + empty)
    common = wishart_fit(request, Settings(on_failure=on_failure))

    is_diagonal = (S.count_nonzero((-2, -1)) == diagonal(S).count_nonzero(-1)).all(-1, True)
    wide = double_dtype(S.dtype)
    whitened = hermitian_congruence(whitener(common.center.to(wide)).unsqueeze(-3), S.to(wide))
    if family.directional:
        whitened = whitened / trace(whitened)[..., None, None]
    series = _Series(whitened, n.unsqueeze(-1) * weights, is_diagonal, family.directional)
    total, costs = series.counts.sum(-1, True), series.cost(whitened, series.counts)
    few = ~absent & ~is_diagonal & (series.counts <= S.shape[-1] - 1)
    singular = few | ~costs.isfinite()
    if on_failure == "raise" and singular.any():
        raise InputError(
            f"{first('S', singular)} is singular, or its n is not above p − 1. Average more looks, "
            'give it a sample_weight of 0, or pass on_failure="mask".'
        )
    mean = (whitened * series.counts[..., None, None]).sum(-3, True) / total[..., None, None]
    statistic = (series.cost(mean, total) - costs.sum(-1, True)).squeeze(-1).clamp_min(0)
    cumulants = (
        series.cumulants(series.counts, k).sum(-1) - series.cumulants(total, k).squeeze(-1)
        for k in (1, 2, 3)
    )
    lost = singular.any(-1) | ~common.converged
    return ChangeResult(
        statistic.masked_fill(lost, torch.nan),
        _survival(statistic, *cumulants).masked_fill(lost, torch.nan),
        series.likeliest_change().masked_fill(lost, -1),
    )
