"""Whether a series of matrices has one centre throughout, and where it changes."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._arrays import as_companion, as_tensor, as_weights, broadcast_shapes, double_dtype
from .._typing import ArrayLike
from ..errors import InputError, first
from ..estimators.wishart import wishart_fit, wishart_request
from ..families import Family, Gaussian, Tyler
from ..families.base import Parameter, above
from ..fitting.settings import Settings, arguments_of
from ..linalg.basics import (
    diagonal,
    factor_logdet,
    field_size,
    hermitian_congruence,
    identity_like,
    trace,
)
from ..linalg.factor import cholesky, whitener
from ..linalg.fusion import fused


class ChangeResult(NamedTuple):
    """A ``statistic``, its ``p_value``, and the index of the first matrix after the ``change``.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> C[25:] *= 3
        >>> int(te.diagnostics.omnibus_test(C, 20).change)
        25
    """

    statistic: Tensor
    p_value: Tensor
    change: Tensor


def _logdet_cumulants(n: Tensor, p: int, c: int) -> Tensor:
    """``(..., 3)``: those of −c·n·log det(S/n), for S a sum of n outer products; 0 for n = 0."""
    half = c * n.masked_fill(n == 0, p) / 2
    shifted = half.unsqueeze(-1) - c / 2 * torch.arange(p, dtype=n.dtype, device=n.device)
    # The limits for a large n cancel in every use, so they are left out.
    limits = enumerate((half.log(), 1 / half, -(half**-2)))
    found = [(-c * n) ** (k + 1) * (shifted.polygamma(k).sum(-1) - p * x) for k, x in limits]
    return torch.stack(found, -1)


@fused(2)
def _logdets(x: Tensor, textured: bool) -> Tensor:
    """Of the shapes alone, if they are ``textured``."""
    found, p = factor_logdet(cholesky(x)), x.shape[-1]
    return found - p * (trace(x) / p).log() if textured else found


class _Series(NamedTuple):
    """Sums of outer products, their degrees of freedom, and which series are diagonal."""

    sums: Tensor
    counts: Tensor
    is_diagonal: Tensor
    textured: bool

    def cumulants(self, counts: Tensor) -> Tensor:
        # Polygamma functions are slow, and few of the counts differ.
        n, places = counts.unique(return_inverse=True)
        p, c = self.sums.shape[-1], field_size(self.sums)
        table = torch.cat([_logdet_cumulants(n, p, c), p * _logdet_cumulants(n, 1, c)])
        if self.textured:
            table = table - _logdet_cumulants(n * p, 1, c).repeat(2, 1)
        return table[places + len(n) * self.is_diagonal]

    def cost(self, sums: Tensor, n: Tensor) -> Tensor:
        """−2 log likelihood, up to a constant, of n samples about their own covariance."""
        logdets = _logdets(sums, self.textured)
        logdets = logdets if self.textured else logdets - sums.shape[-1] * n.log()
        return (field_size(sums) * n * logdets).masked_fill(n == 0, 0)

    def likeliest_change(self) -> Tensor:
        """Each split's likelihood ratio is taken over its mean, which is larger near the ends."""
        earlier, before = self.sums.cumsum(-3), self.counts.cumsum(-1)
        later, after = self.sums.flip(-3).cumsum(-3), self.counts.flip(-1).cumsum(-1)
        first, last = (
            torch.stack([self.cost(x, n), self.cumulants(n)[..., 0]])
            for x, n in ((earlier, before), (later, after))
        )
        losses, usual = first.roll(1, -1) + last.flip(-1) - first[..., -1:]
        possible = (self.counts > 0) & (before > self.counts)
        best = (losses / usual).nan_to_num(0).masked_fill(~possible, torch.inf).argmin(-1)
        return best.masked_fill(~possible.any(-1), -1)


def _survival(statistic: Tensor, mean: Tensor, variance: Tensor, third: Tensor) -> Tensor:
    """Of the shifted gamma law that has these cumulants."""
    scale = third / (2 * variance)
    shape = variance / scale.square()
    value = torch.special.gammaincc(shape, ((statistic - mean) / scale + shape).clamp_min(0))
    return value.masked_fill(variance < 1e-9, 1)


@torch.no_grad()
def omnibus_test(
    S: ArrayLike,
    n: Parameter,
    family: Family = Gaussian(),
    *,
    sample_weight: ArrayLike | None = None,
    on_failure: str = "raise",
) -> ChangeResult:
    """Test that a series of sums of n outer products has one centre, and find where it changes.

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

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> C[25:] *= 3
        >>> bool(te.diagnostics.omnibus_test(C, 20).p_value < 1e-6)
        True

    Reference:
        K. Conradsen, A. A. Nielsen and H. Skriver, "Determining the points of change in time series
        of polarimetric SAR data", IEEE Transactions on Geoscience and Remote Sensing, 2016.
    """
    if not (type(family) is Tyler or getattr(family, "weighs_alike", False)):
        raise InputError(f"family must be Gaussian() or Tyler(); got {family!r}.")
    if n is None:
        raise InputError("n is needed. fit_wishart(S, None).n estimates it where nothing changes.")
    S = as_tensor(S, "S")
    request = wishart_request("S", S, n, family)
    request.kind.check_shape(tuple(S.shape), "S")
    if not S.shape[-3]:
        raise InputError(f"S has no dates: its shape is {tuple(S.shape)}. Give it one at least.")
    stated = S.real.new_ones(S.shape[-3]) if sample_weight is None else sample_weight
    weights = as_weights(stated, "sample_weight", S.shape[-3], S.device)
    n = as_companion(above(n, 0, "n", "positive"), "n", torch.float64, S.device)
    broadcast_shapes(S=S.shape[:-3], sample_weight=weights.shape[:-1], n=n.shape)
    weights = weights / weights.amax(-1, True).clamp_min(1e-300)
    absent = weights == 0
    # A series with no dates has nothing to fit, and must not fail.
    empty, given = absent.all(-1, True), None if sample_weight is None else weights
    if absent.any():
        S, given = torch.where(absent[..., None, None], identity_like(S), S), weights + empty
    request = request._replace(data=S, sample_weight=given)
    common = wishart_fit(
        request, Settings(on_failure=on_failure, arguments=arguments_of(omnibus_test))
    )

    is_diagonal = S[..., 0, -1].eq(0).all(-1, True)
    if is_diagonal.any():
        is_diagonal = (S.count_nonzero((-2, -1)) == diagonal(S).count_nonzero(-1)).all(-1, True)
    sums = S.to(double_dtype(S.dtype))
    if family.directional:
        sums = hermitian_congruence(whitener(common.center.to(sums.dtype)).unsqueeze(-3), sums)
        sums = sums / trace(sums)[..., None, None]
    counts = n.unsqueeze(-1) * weights
    sums = sums * counts[..., None, None]
    series, total = _Series(sums, counts, is_diagonal, family.directional), counts.sum(-1, True)
    costs = series.cost(sums, counts)
    singular = ~costs.isfinite() | (~absent & ~is_diagonal & (counts <= S.shape[-1] - 1))
    if on_failure == "raise" and singular.any():
        raise InputError(
            f"{first('S', singular)} is singular, or its n is not above p − 1. Average more looks, "
            'give it a sample_weight of 0, or pass on_failure="mask".'
        )
    statistic = (series.cost(sums.sum(-3, True), total)[..., 0] - costs.sum(-1)).clamp_min(0)
    cumulants = (series.cumulants(counts).sum(-2) - series.cumulants(total)[..., 0, :]).unbind(-1)
    lost = singular.any(-1) | ~common.converged
    return ChangeResult(
        statistic.masked_fill(lost, torch.nan),
        _survival(statistic, *cumulants).masked_fill(lost, torch.nan),
        series.likeliest_change().masked_fill(lost, -1),
    )
