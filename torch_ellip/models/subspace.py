"""A training set of sample covariances, on its independent channels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..estimators.any_rank import outer
from ..estimators.center import center_fit, center_request
from ..estimators.groups import Groups
from ..estimators.quick_center import quick_whitener
from ..estimators.wishart import wishart_fit, wishart_request
from ..families import DensityGenerator
from ..fitting.settings import Settings
from ..linalg.basics import (
    congruence,
    diagonal,
    factor_logdet,
    field_size,
    hermitian,
    shrink,
    trace,
)
from ..linalg.defects import channel_mixing, independent_channels, rank
from ..linalg.factor import cholesky, failed, invert_lower, unwhiten
from .inputs import on_channels, with_data

# Both are well below the sampling error of what they bound.
CENTER_TOLERANCE = 1e-4
PARAMETER_TOLERANCE = 2e-3
# A channel is dead below this multiple of its usual variance.
_DEAD = 1e-3
# A null space is filled with this much of a centre, times its share of the channels.
_FILLING = 0.3


def trusted_fit(S: Tensor, n: Any, family: DensityGenerator, weights: Tensor, tol: float) -> Any:
    request = wishart_request("X", S, n, family, sample_weight=weights)
    return wishart_fit(request, Settings(tol=tol, trusted=True))


def trusted_center(C: Tensor, weights: Tensor, tol: float) -> Tensor:
    request = center_request("X", C, sample_weight=weights)
    return center_fit(request, Settings(tol=tol, trusted=True)).center


class Training(NamedTuple):
    """Positive definite matrices, and their shares, from the rows ``kept`` of the input."""

    covariances: Tensor
    share: Tensor
    kept: Tensor
    channels: Tensor
    # Which matrices had full rank before any shrinkage, and the typical rank.
    regular: Tensor
    rank: int
    # The matrices before any shrinkage, and the map from ``channels`` back to all, if they differ.
    given: Tensor
    mixing: Tensor | None
    # Which of their channels were zero, if any matrix was singular.
    zeros: Tensor | None = None

    @property
    def p(self) -> int:
        """The size of the input."""
        return len(self.channels if self.mixing is None else self.mixing)

    def center(self, tol: float = CENTER_TOLERANCE) -> Tensor:
        """That of ``fit_center``. Channels are first scaled, so not even its error has units."""
        units = outer((self.share @ diagonal(self.covariances).log() / 2).exp())
        standard = self.covariances / units
        frame = quick_whitener(standard, Groups(), tol, self.share)
        found = trusted_center(standard, self.share, tol) if frame is None else unwhiten(frame)
        return found * units

    def filling(self) -> float:
        """How much of a centre it takes to keep the matrices' null spaces from swamping them."""
        return _FILLING * (1 - self.rank / len(self.channels))

    def known_n(self, n: float | None) -> float | None:
        """A likelihood cannot estimate n from singular matrices, but their rank is n."""
        return float(self.rank) if n is None and self.rank < len(self.channels) else n

    def shared_parameters(
        self,
        rows: Tensor,
        centers: Tensor,
        share: Tensor,
        n: float | None,
        family: DensityGenerator,
        exact_n: float = 0.0,
    ) -> tuple[float, DensityGenerator]:
        """Maximum likelihood n and family for matrices ``rows``, each about its own centre.

        If they all equal their centres, n is ``exact_n``, or else just above p.
        """
        n = self.known_n(n)
        if n is not None and not family.unknowns():
            return n, family
        whitened = hermitian(congruence(invert_lower(cholesky(centers)), self.covariances[rows]))
        if n is None:
            regular = self.regular[rows]
            n = _from_sizes(whitened, share * regular, exact_n)
            if n is None and not regular.all():
                # Singular matrices say nothing about n, but the tails must account for them.
                n = float(trusted_fit(whitened, n, family, share * regular, PARAMETER_TOLERANCE).n)
        fit = trusted_fit(whitened, n, family, share, PARAMETER_TOLERANCE)
        return float(fit.n), fit.family.map(float)


def _from_sizes(whitened: Tensor, share: Tensor, exact_n: float) -> float | None:
    """n from the spread of sizes, if shapes do not vary: one channel, or one matrix a centre."""
    p, sizes, share = whitened.shape[-1], trace(whitened).log(), share / share.sum()
    spread = p * (sizes - math.log(p)) - factor_logdet(cholesky(whitened))
    if spread @ share > 1e-6:
        return None
    variance = float((sizes - sizes @ share).square() @ share)
    return max(p + 1.0, 2 / (variance * field_size(whitened) * p) if variance > 1e-6 else exact_n)


def _stuck_channels(covariances: Tensor) -> Tensor:
    """Channels held at a constant, whose variance is only the rounding of their mean.

    A live channel can be as small, in other units. But its variance is neither ever 0 nor always
    the same, and it has chance correlations.
    """
    variances = diagonal(covariances)
    low, high = variances.aminmax(dim=0)
    loudest = high.argmax()
    stuck = (high < 1e-8 * high[loudest]) & ((low == 0) | (low == high))
    if not stuck.any():
        return stuck
    chance = 1e-8 * variances * variances[:, loudest, None]
    return stuck & (covariances[:, loudest].abs().square() <= chance).all(0)


def has_dead_channel(training: Training) -> Tensor:
    """Which matrices have a channel far below its usual share of the power."""
    logs = diagonal(training.covariances).log()
    logs = logs - logs.median(0).values
    logs = logs - logs.median(-1, keepdim=True).values
    singular = ~training.regular & (training.rank == len(training.channels))
    return singular | (logs < math.log(_DEAD)).any(-1)


def prepare_training(X: Any, sample_weight: Any, groups: int) -> Training:
    """``groups`` is the number of centres to be fitted."""
    inputs, weights = with_data(X, sample_weight)
    if not len(weights):
        raise InputError(
            "X holds no matrices, or each is all zero, is all NaN, or has a sample_weight of 0. "
            "Give it one that holds data."
        )
    covariances, dtype, kept = inputs.covariances, inputs.dtype, inputs.rows()
    share = weights / weights.sum()
    mean = torch.tensordot((share / trace(covariances)).to(covariances.dtype), covariances, 1)
    alive = ~_stuck_channels(covariances)
    mean = mean * alive * alive.unsqueeze(-1)

    # Matrices computed in single precision and stored in double have null spaces of noise.
    for precision in dict.fromkeys((dtype.to_real(), torch.float32)):
        channels = kept.new_tensor(independent_channels(mean, precision))
        reduced = on_channels(covariances, channels)
        regular = ~failed(cholesky(reduced))
        origin = reduced, None if reduced is covariances else channel_mixing(mean, channels)
        if regular.all():
            return Training(reduced, share, kept, channels, regular, len(channels), *origin)

    ranks = rank(reduced, dtype).clamp_min(1)
    # A dead channel lowers the rank, but not the number of samples behind a matrix.
    p, zeros = len(channels), diagonal(reduced) == 0
    typical = int(ranks.masked_fill(ranks + zeros.sum(-1) == p, p).median())
    regular = regular & (ranks == p)
    # Shrinking toward the pooled centre, and not the identity, keeps the model affine invariant.
    pooled = share * regular if 2 * typical > p and regular.any() else share
    request = center_request("X", reduced, sample_weight=pooled)
    robust = center_fit(request, Settings(tol=CENTER_TOLERANCE, on_failure="mask", trusted=True))
    # A few singular matrices have no robust centre.
    factor = cholesky(robust.center if robust.converged else mean[channels][:, channels])
    amount = min(0.5, max(1e-4, (p * groups / (typical * len(share))) ** 2))
    whitened = shrink(
        congruence(invert_lower(factor), reduced), amount * (~regular).to(share.dtype)
    )
    filled = hermitian(congruence(factor, whitened))
    return Training(filled, share, kept, channels, regular, typical, *origin, zeros)
