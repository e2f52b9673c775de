"""Sample covariances as a model takes them: checked, and reduced to independent channels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_array, as_shares, device_of, require_square
from ..errors import InputError
from ..estimators.center import center_fit, center_request
from ..estimators.wishart import wishart_fit, wishart_request
from ..families import DensityGenerator
from ..fitting.failures import failure, sample_verdict
from ..fitting.samples import MatrixSamples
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
from ..linalg.defects import independent_channels, rank
from ..linalg.factor import cholesky, failed, invert_lower
from ..solver.collective import Ranks

# Both are well below the sampling error of what they bound.
CENTER_TOLERANCE = 1e-4
PARAMETER_TOLERANCE = 2e-3
# A channel is dead below this multiple of its usual variance.
_DEAD = 1e-3


def checked_covariances(
    X: Any, hidden: Tensor | None = None, p: int | None = None
) -> tuple[Tensor, torch.dtype]:
    """``(N, p, p)`` in double precision, and the dtype whose rounding the values carry."""
    array = as_array(X, "X")
    require_square(tuple(array.shape), "X")
    if array.ndim != 3 or array.shape[-1] != (p or array.shape[-1]):
        size = p or "p"
        raise InputError(f"X must have shape (N, {size}, {size}); got {tuple(array.shape)}.")
    hidden = None if hidden is None else hidden[None]
    samples = MatrixSamples(array[None], 1.0, hidden, device_of(array), Ranks())
    with torch.no_grad():
        faults = samples.defects(trusted=False)
    if faults is not None and (packed := int(sample_verdict(faults, samples.ranks))):
        raise failure(packed, "X", (), samples.p, samples.ranks)
    blocks = list(samples.blocks())
    return (blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1))[0], samples.result_dtype


def on_channels(covariances: Tensor, channels: Tensor, like: Tensor | None = None) -> Tensor:
    if like is not None and (like.is_complex() != covariances.is_complex()):
        if covariances.is_complex():
            raise InputError("X is complex, but the model was fitted to real data. Fit it again.")
        covariances = covariances.to(like.dtype)
    if len(channels) == covariances.shape[-1]:
        return covariances
    return covariances[:, channels[:, None], channels]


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
    # Which of their channels were zero, if any matrix was singular.
    zeros: Tensor | None = None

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
    array = as_array(X, "X")
    if not array.ndim or not len(array):
        raise InputError("X holds no matrices. It must have shape (N, p, p), with N at least 1.")
    share = as_shares(sample_weight, len(array), device_of(array), "sample_weight")
    if share.ndim != 1:
        raise InputError(
            f"sample_weight must have shape ({len(array)},); got {tuple(share.shape)}."
        )
    (kept,) = share.nonzero(as_tuple=True)
    covariances, dtype = checked_covariances(array, share == 0 if len(kept) < len(share) else None)
    if len(kept) < len(share):
        covariances, share = covariances[kept], share[kept]
    mean = torch.tensordot((share / trace(covariances)).to(covariances.dtype), covariances, 1)
    alive = ~_stuck_channels(covariances)
    mean = mean * alive * alive.unsqueeze(-1)

    # Matrices computed in single precision and stored in double have null spaces of noise.
    for precision in dict.fromkeys((dtype.to_real(), torch.float32)):
        channels = kept.new_tensor(independent_channels(mean, precision))
        reduced = on_channels(covariances, channels)
        regular = ~failed(cholesky(reduced))
        if regular.all():
            return Training(reduced, share, kept, channels, regular, len(channels))

    ranks = rank(reduced, dtype).clamp_min(1)
    # A dead channel lowers the rank, but not the number of samples behind a matrix.
    p, zeros = len(channels), diagonal(reduced) == 0
    typical = int(ranks.masked_fill(ranks + zeros.sum(-1) == p, p).median())
    regular = regular & (ranks == p)
    # Shrinking toward the pooled centre, and not the identity, keeps the model affine invariant.
    pooled = share * regular if 2 * typical > p and regular.any() else share
    factor = cholesky(trusted_center(reduced, pooled, CENTER_TOLERANCE))
    amount = min(0.5, max(1e-4, (p * groups / (typical * len(share))) ** 2))
    whitened = shrink(
        congruence(invert_lower(factor), reduced), amount * (~regular).to(share.dtype)
    )
    return Training(
        hermitian(congruence(factor, whitened)), share, kept, channels, regular, typical, zeros
    )
