"""Discriminant analysis with elliptical Wishart classes and calibrated probabilities."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_array, as_shares, as_tensor
from ..errors import InputError
from ..families import DensityGenerator, StudentT
from ..families.base import above, require_density
from ..linalg.basics import congruence, frobenius_inner, hermitian
from ..linalg.eigen import eigh
from ..linalg.factor import cholesky, invert_lower
from ..manifolds.frechet import frechet_mean
from .scores import center_scores, class_scores, precisions_and_logdets
from .subspace import (
    CENTER_TOLERANCE,
    Training,
    checked_covariances,
    on_channels,
    prepare_training,
    trusted_fit,
)

_LEVELS = (0.0, 1.0, 2.0, 3.0)
_FOLDS = 8
# A Gaussian's standard deviation over its median absolute deviation.
_DEVIATION = 1.4826
# The logarithm of the least excess power that makes a matrix an artefact.
_LEAST_ARTEFACT = 1.5
# The tolerance of the centres about which n and the family are estimated.
_ROUGH = 0.02


class Discriminant(NamedTuple):
    """A fitted classifier.

    Attributes:
        p: the size of its input.
        channels: the independent channels, on which it works.
        centers: the class centres on those channels, at the covariances' scale.
        n: the effective degrees of freedom.
        family: the family, with estimated parameters filled in.
        priors: the class probabilities before the data.
        temperature: the divisor of the log-likelihoods.
        denoising: the level at which the centres' differences were shrunk.
    """

    p: int
    channels: Tensor
    centers: Tensor
    n: float
    family: DensityGenerator
    priors: Tensor
    temperature: float
    denoising: float

    def logits(self, X: Any) -> Tensor:
        """``(N, classes)``, whose softmax is the calibrated posterior."""
        covariances = on_channels(checked_covariances(X, p=self.p)[0], self.channels, self.centers)
        scores = center_scores(covariances, self.centers, self.n, self.family)
        return scores / self.temperature + self.priors.log()


def denoised(centers: Tensor, levels: Tensor) -> Tensor:
    """``(..., classes, p, p)`` to ``(levels, ..., classes, p, p)``, affine equivariantly.

    Against the mean of all classes, most of a centre's log eigenvalues are sampling noise and a
    few are the class. Those within ``level`` robust deviations of their median are drawn to it.
    """
    factor = cholesky(frechet_mean(centers, None, 1e-3, 200)).unsqueeze(-3)
    values, vectors = eigh(hermitian(congruence(invert_lower(factor), centers)))
    logs = values.log()
    middle = logs.quantile(0.5, -1, keepdim=True)
    deviation = logs - middle
    noise = _DEVIATION * deviation.abs().quantile(0.5, -1, keepdim=True)
    cut = (levels.view(-1, *[1] * logs.ndim) * noise).square()
    kept = deviation * (1 - cut / (deviation.square() + cut).clamp_min(1e-300))
    root = (factor @ vectors) * ((middle + kept) / 2).exp().unsqueeze(-2)
    return hermitian(root @ root.mH)


def _calibrate(scores: Tensor, labels: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The best temperature for each of ``scores`` ``(levels, N, classes)``, and its log-loss."""
    classes = scores.shape[-1]
    share = share / share.sum()
    frequencies = share.new_zeros(classes).index_add_(0, labels, share)
    # As in Platt's scaling, N correct answers do not justify certainty.
    doubt = classes / (len(labels) + classes) / 2
    targets = torch.nn.functional.one_hot(labels, classes).T * (1 - doubt) + doubt / classes
    scores = (scores - scores.amax(-1, keepdim=True)).mT.contiguous()
    offset = frequencies.clamp_min(doubt).log().unsqueeze(-1)
    middle, radius = scores.abs().mean((-2, -1)).clamp_min(1e-12).log(), 8.0
    grid = torch.linspace(-1, 1, 5, dtype=scores.dtype, device=scores.device).unsqueeze(-1)
    for _ in range(6):
        trials = middle + radius * grid
        logits = scores / trials.exp()[..., None, None] + offset
        losses = -(logits.log_softmax(-2) * targets).sum(-2) @ share
        loss, best = losses.min(0)
        middle, radius = trials.gather(0, best[None])[0], radius / 3
    return middle.exp(), loss


def _artefacts(covariances: Tensor, present: Tensor) -> Tensor:
    """The members ``(classes, K, p, p)`` whose shape is grossly unlike their class's.

    A t-Wishart centre resists any size, but one huge source in a share 1/p of the matrices breaks
    it. Such a source barely moves the harmonic mean, against which each matrix is measured here.
    """
    precisions, logdets = precisions_and_logdets(covariances)
    sizes = (logdets - logdets[:, :1]) / covariances.shape[-1]
    harmonic = (precisions * (sizes.exp() * present)[..., None, None]).sum(1, keepdim=True)
    logs = (frobenius_inner(harmonic, covariances).log() - sizes).masked_fill(~present, torch.nan)
    excess = logs - logs.nanmedian(1, keepdim=True).values
    noise = _DEVIATION * excess.abs().nanmedian(1, keepdim=True).values
    return excess > (6 * noise).clamp_min(_LEAST_ARTEFACT)


def _class_fit(
    training: Training,
    members: Tensor,
    present: Tensor,
    n: float,
    family: DensityGenerator,
    tol: float,
) -> tuple[Tensor, Tensor]:
    """The class centres, and each member's weight in its centre."""
    share = training.share[members] * present
    fit = trusted_fit(training.covariances[members], n, family, share, tol)
    return fit.center * n, fit.weights * share


def _held_out_scores(
    training: Training,
    members: Tensor,
    present: Tensor,
    weights: Tensor,
    levels: Tensor,
    n: float,
    family: DensityGenerator,
) -> tuple[Tensor, Tensor]:
    """Cross-validated scores ``(levels, M, classes)``, and their M rows.

    Each fold is a run of consecutive members of every class, so that it feels drift in time.
    """
    counts = present.sum(-1, keepdim=True)
    fold = ((present.cumsum(-1) - 1) * _FOLDS // counts).masked_fill(~present | (counts < 2), -1)
    folds = fold[fold >= 0].unique()
    remaining = fold != folds[:, None, None]
    mass = (training.share[members] * present * remaining).sum(-1, keepdim=True)
    mixing = (weights * remaining / mass).transpose(0, 1).to(training.covariances.dtype)
    sums = (mixing @ training.covariances[members].flatten(-2)).transpose(0, 1)
    p = len(training.channels)
    centers = denoised(hermitian(sums.unflatten(-1, (p, p))), levels)
    rows = [members[~keep] for keep in remaining]
    precisions, logdets = precisions_and_logdets(centers)
    scores = [
        class_scores(training.covariances[index], precisions[:, i], logdets[:, i], n, family)
        for i, index in enumerate(rows)
    ]
    return torch.cat(scores, 1), torch.cat(rows)


@torch.no_grad()
def fit_discriminant(
    X: Any,
    labels: Any,
    n: float | None = None,
    family: DensityGenerator | None = None,
    *,
    priors: Any = None,
    sample_weight: Any = None,
    denoising: float | str = "auto",
    calibrate: bool = True,
) -> Discriminant:
    """Fit one elliptical Wishart centre to each class, leaving out gross artefacts.

    Args:
        X: sample covariances ``(N, p, p)``, in any units and of any rank.
        labels: ``(N,)`` integers from 0.
        n: the effective degrees of freedom; by default, their maximum likelihood.
        family: by default ``StudentT()``, with ν estimated.
        priors: class probabilities; by default the weighted frequencies.
        sample_weight: ``(N,)``, non-negative.
        denoising: how far to shrink the noise in the centres; 0 for none. "auto" cross-validates.
        calibrate: divide the log-likelihoods by a cross-validated temperature.
    """
    family = require_density(family or StudentT(), "Discriminant analysis", known=False)
    n, X = above(n, 0, "n", "positive"), as_array(X, "X")
    labels = as_tensor(labels, "labels")
    if labels.shape != X.shape[:1] or (labels != labels.round().abs()).any():
        raise InputError(f"labels must be one integer from 0 for each of the {len(X)} matrices.")
    if denoising != "auto" and (isinstance(denoising, str) or not denoising >= 0):
        raise InputError(f'denoising must be "auto" or a number from 0; got {denoising!r}.')
    classes = int(labels.max()) + 1 if len(labels) else 0
    training = prepare_training(X, sample_weight, classes)
    share, p = training.share, len(training.channels)
    labels = labels.to(share.device, torch.long)[training.kept]
    counts = labels.bincount(minlength=classes)
    if classes < 2 or not counts.all():
        raise InputError(
            "At least two classes are needed, each with a matrix of positive weight; "
            f"got counts {counts.tolist()}."
        )
    position = torch.arange(int(counts.max()), device=share.device)
    present = position < counts.unsqueeze(-1)
    offsets = (counts.cumsum(0) - counts).unsqueeze(-1)
    members = labels.argsort(stable=True)[(offsets + position) * present]

    if priors is None:
        priors = share.new_zeros(classes).index_add_(0, labels, share)
    priors = as_shares(priors, classes, share.device, "priors")
    artefacts = _artefacts(training.covariances[members], present)
    share = share.index_fill(0, members[artefacts], 0)
    training, present = training._replace(share=share), present & ~artefacts

    if n is None or family.unknowns():
        rough, _ = _class_fit(training, members, present, p, StudentT(p * p / 4), _ROUGH)
        everyone = torch.arange(len(labels), device=share.device)
        n, family = training.shared_parameters(everyone, rough[labels], share, n, family)
    centers, weights = _class_fit(training, members, present, n, family, CENTER_TOLERANCE)

    levels = share.new_tensor(_LEVELS if denoising == "auto" else [denoising])
    best, temperature = 0, 1.0
    if (calibrate or len(levels) > 1) and present.sum(-1).max() > 1:
        scores, rows = _held_out_scores(training, members, present, weights, levels, n, family)
        temperatures, losses = _calibrate(scores, labels[rows], share[rows])
        best = int(losses.argmin())
        temperature = float(temperatures[best]) if calibrate else 1.0
    elif calibrate:
        # With one matrix to a class nothing can be held out. New matrices will score less clearly.
        scores = center_scores(training.covariances, centers, n, family)
        temperature = float(_calibrate(scores[None], labels, share)[0])
    if levels[best] > 0:
        centers = denoised(centers, levels[best : best + 1])[0]
    return Discriminant(
        X.shape[-1], training.channels, centers, n, family, priors, temperature, float(levels[best])
    )
