"""Fit the classifier: its centres, then its settings and temperature by cross-validation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_array, as_shares, as_tensor
from .._typing import ArrayLike
from ..errors import InputError
from ..families import BetaPrime, DensityGenerator
from ..families.base import above, require_density
from ..linalg.basics import field_size, hermitian_dimension
from ..manifolds.frechet import frechet_mean
from .denoising import denoised
from .discriminant import Discriminant, spectra
from .scores import center_scores
from .spectral_scores import (
    holds_gross_artefact,
    misfit,
    spectral_scores,
    usual_of,
    usual_without_data,
)
from .subspace import (
    CENTER_TOLERANCE,
    Training,
    has_dead_channel,
    prepare_training,
    trusted_center,
    trusted_fit,
)
from .validation import Calibration, Classes, as_priors_say, calibrated

_LEVELS = (0.0, 1.0, 2.0, 3.0)
# The first κ weighs loud and quiet directions alike. The second is more sensitive to a class that
# adds power in a few.
_KAPPAS = (1.0, 0.1)
# Classes whose sizes differ by less than this factor count as equal.
_UNEQUAL = 1.2
# Not 0, or a class or a fold could be left with no weight.
_NEARLY_NOTHING = 1e-3
# How many classes of one matrix set the temperature.
_MOST_ALONE = 64
# The tolerance of centres that serve only to estimate or choose something else.
_ROUGH = 0.01


def _with_family(
    training: Training, classes: Classes, n: float | None, family: DensityGenerator
) -> tuple[float, DensityGenerator]:
    if n is not None and not family.unknowns():
        return n, family
    rough = _centers(training, classes, training.share, None, None, _ROUGH)
    everyone = torch.arange(len(classes.labels), device=rough.device)
    return training.shared_parameters(everyone, rough[classes.labels], training.share, n, family)


def _centers(
    training: Training,
    classes: Classes,
    weights: Tensor,
    n: Any,
    family: DensityGenerator | None,
    tol: float,
) -> Tensor:
    def fit(members: Tensor, own: Tensor) -> Tensor:
        matrices = training.covariances[members]
        if family is None and members.shape[-1] <= 2:
            # Neither of two can be told for an outlier, and their midpoint predicts best.
            return frechet_mean(matrices, own, tol, 200)
        if family is None:
            return trusted_center(matrices, own, tol)
        return trusted_fit(matrices, n, family, own, tol).center * n

    return classes.centers(fit, weights)


def _without_artefacts(
    training: Training, classes: Classes, filling: float
) -> tuple[Training, Tensor]:
    """The centres, and the shares that gave them: a gross artefact has next to none."""

    def fit(flags: Tensor) -> tuple[Training, Tensor]:
        share = torch.where(flags, _NEARLY_NOTHING * training.share, training.share)
        centers = _centers(training, classes, share, None, None, CENTER_TOLERANCE)
        return training._replace(share=share), centers

    # A channel that dies partway through a recording is in too many trials for a centre to resist.
    flags = has_dead_channel(training)
    found = _, centers = fit(flags)
    own = spectra(training.covariances, centers[classes.labels], centers, filling)
    gross = holds_gross_artefact(own, found[0].share) & ~flags
    return fit(flags | gross) if gross.any() else found


class Trained(NamedTuple):
    """A model, its training set, and the calibrated log-likelihoods of the ``rows`` held out."""

    model: Discriminant
    training: Training
    classes: Classes
    rows: Tensor
    logits: Tensor


class _Validation(NamedTuple):
    """Held-out matrices in the order of their folds, and the centres that each fold leaves."""

    model: Discriminant
    # The degrees of freedom, if the caller gave them.
    n: float | None
    parts: tuple[Tensor, ...]
    labels: Tensor
    share: Tensor
    partial: Tensor
    # The effective size of each class, and of each class as each held-out matrix sees it.
    sizes: Tensor
    sizes_without: Tensor

    def _scored(self, models: list[Discriminant], partial: Tensor) -> Any:
        """The candidates, their scores, and the cost of a usual divergence."""
        model, folds = self.model, list(zip(self.parts, partial.unbind(1)))
        if model.family is not None:
            scores = [center_scores(x, centers, model.n, model.family) for x, centers in folds]
            return models, torch.cat(scores, 1), None
        fill, dimension = (model.centers, model.filling), hermitian_dimension(model.centers) - 1
        logs = torch.cat([spectra(x[:, None], centers[:, None], *fill) for x, centers in folds], 1)
        own = logs[:, torch.arange(len(self.labels), device=logs.device), self.labels]
        c, candidates, found = field_size(model.centers), [], []
        for kappa in _KAPPAS:
            usual = usual_of(own, self.share, own.new_full((len(own),), kappa), dimension)
            n = (
                (dimension or 1) / (c * usual.divergence)
                if self.n is None
                else 0 * usual.size + self.n
            )
            found.append(spectral_scores(logs, usual, c * n / 2))
            fields = zip(models, n.tolist(), torch.stack(usual, -1))
            candidates += [x._replace(n=degrees, usual=numbers) for x, degrees, numbers in fields]
        return candidates, *map(torch.cat, zip(*found))

    def candidates(self, levels: Sequence[float]) -> tuple[list[Discriminant], Calibration]:
        """A calibrated model for each κ and level of denoising, and how it predicts."""
        model, sizes = self.model, self.sizes
        every = denoised(
            torch.cat([model.centers[None], self.partial]), sizes.new_tensor(levels), sizes
        )
        models = [
            model._replace(centers=x, denoising=level) for x, level in zip(every[:, 0], levels)
        ]
        models, scores, unit = self._scored(models, every[:, 1:])
        counted = as_priors_say(self.labels, self.share, model.priors)
        # A centre of K matrices lies farther from new ones by about 1/K, so large classes gain.
        unequal = unit is not None and bool(sizes.max() > _UNEQUAL * sizes.min())
        found = calibrated(
            scores, self.labels, counted, unit / self.sizes_without if unequal else None
        )
        handicaps = [None if unit is None else x * unequal / sizes for x in found.allowed]
        fields = zip(models, found.temperatures.tolist(), handicaps)
        return [x._replace(temperature=t, handicaps=own) for x, t, own in fields], found


def _validated(
    model: Discriminant,
    training: Training,
    classes: Classes,
    rows: Tensor,
    levels: Sequence[float],
    n: float | None,
) -> Trained:
    """The model whose settings predict the held-out ``rows`` well, with its temperature."""
    share, folds = training.share, classes.folds
    rows = rows[folds[rows].argsort(stable=True)]
    weights = share * (folds != torch.arange(int(folds.max()) + 1, device=folds.device)[:, None])
    partial = _centers(training, classes, weights, model.n, model.family, _ROUGH)
    parts = training.covariances[rows].split(folds[rows].bincount().tolist())
    sizes = classes.sizes(share), classes.sizes(weights)[folds[rows]]
    validation = _Validation(model, n, parts, classes.labels[rows], share[rows], partial, *sizes)
    models, found = validation.candidates(levels)
    # Folds of a pair hold one matrix, which says nothing of what suits a mean.
    best = int(found.losses.argmin()) if classes.counts.max() > 2 else 0
    return Trained(models[best], training, classes, rows, found.logits[best])


def _without_held_out(model: Discriminant, n: float | None) -> Discriminant:
    """With one matrix to a class, the classes' differences stand in for those within one."""
    if model.family is not None:
        return model
    centers, dimension = model.centers, hermitian_dimension(model.centers) - 1
    divergences, sizes = misfit(
        logs := spectra(centers, centers.roll(1, 0), centers, model.filling), 1.0, logs.new_ones(1)
    )
    spread = (divergences + centers.shape[-1] * sizes.square() / 2).median().clamp_min(1e-12)
    usual = usual_without_data(spread, dimension, centers.shape[-1])
    n = n or (dimension or 1) / (field_size(centers) * float(spread))
    return model._replace(n=n, usual=torch.stack(usual), handicaps=torch.zeros_like(model.priors))


def _classes(labels: Tensor, count: int, training: Training) -> Classes:
    labels = labels.to(training.share.device, torch.long)[training.kept]
    counts = labels.bincount(minlength=count)
    if count < 2 or not counts.all():
        raise InputError(
            "At least two classes are needed, each with a matrix that holds data and has a "
            f"positive weight; got counts {counts.tolist()}."
        )
    if training.zeros is not None and training.rank == len(training.channels):
        alive = counts.new_zeros(count, training.rank).index_add_(
            0, labels, 1 - training.zeros.long()
        )
        if len(places := (alive == 0).nonzero()):
            label, channel = int(places[0, 0]), int(training.channels[places[0, 1]])
            raise InputError(
                f"Channel {channel} is zero in every matrix of class number {label}, and not in "
                "the other classes, so it alone would decide. Remove that channel from X."
            )
    return Classes.of(labels, counts)


@torch.no_grad()
def fit_discriminant(
    X: ArrayLike,
    labels: ArrayLike,
    n: float | None = None,
    family: DensityGenerator | None = None,
    *,
    priors: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    denoising: float | str = "auto",
    calibrate: bool = True,
) -> Discriminant:
    """Fit a centre to each class, and score matrices by how well each centre explains them.

    By default the centres are those of ``fit_center``, and the scores leave out the directions in
    which a matrix holds an artefact. Both resist loud and quiet trials, sources and dead channels.
    Matrices whose rank is below p/2 take ``BetaPrime()`` instead.

    Args:
        X: sample covariances ``(N, p, p)``, in any units and of any rank.
        labels: ``(N,)`` integers from 0.
        n: the effective degrees of freedom; estimated by default.
        family: use this elliptical Wishart's centres and likelihood, which resist only sizes.
        priors: class probabilities; by default the weighted frequencies.
        sample_weight: ``(N,)``, non-negative.
        denoising: how far to shrink the noise in the centres; 0 for none. "auto" cross-validates.
        calibrate: divide the log-likelihoods by a cross-validated temperature.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> y = np.arange(40) % 2
        >>> C[y == 1, 0, 0] *= 9
        >>> te.models.fit_discriminant(C, y).logits(C[:2]).argmax(-1)
        tensor([0, 1])
    """
    model = train_discriminant(X, labels, n, family, priors, sample_weight, denoising).model
    return model if calibrate else model._replace(temperature=1.0)


def train_discriminant(
    X: Any,
    labels: Any,
    n: float | None,
    family: DensityGenerator | None,
    priors: Any,
    sample_weight: Any,
    denoising: float | str,
) -> Trained:
    if family is not None:
        require_density(family, "Discriminant analysis", known=False)
    n, X = above(n, 0, "n", "positive"), as_array(X, "X")
    labels = as_tensor(labels, "labels")
    if labels.shape != X.shape[:1] or (labels != labels.round().abs()).any():
        raise InputError(f"labels must be one integer from 0 for each of the {len(X)} matrices.")
    if denoising != "auto" and (isinstance(denoising, str) or not denoising >= 0):
        raise InputError(f'denoising must be "auto" or a number from 0; got {denoising!r}.')
    count = int(labels.max()) + 1 if len(labels) else 0
    training = prepare_training(X, sample_weight, count)
    classes, share, p = _classes(labels, count, training), training.share, len(training.channels)
    masses = share.new_zeros(count).index_add_(0, classes.labels, share)
    priors = as_shares(masses if priors is None else priors, count, share.device, "priors")

    if family is None and 2 * training.rank < p:
        # Such a matrix has no majority of directions by which to tell an artefact.
        family = BetaPrime()
    if family is None:
        filling = training.filling()
        training, centers = _without_artefacts(training, classes, filling)
    else:
        filling, (n, family) = 0.0, _with_family(training, classes, n, family)
        centers = _centers(training, classes, share, n, family, CENTER_TOLERANCE)
    fields: Any = X.shape[-1], training.channels, centers, n, family, priors, 1.0, 0.0
    model = Discriminant(*fields)._replace(filling=filling)
    if len(rows := classes.held_out(p)):
        levels = _LEVELS if isinstance(denoising, str) else (float(denoising),)
        return _validated(model, training, classes, rows, levels, n)
    if denoising != "auto" and denoising:
        centers = denoised(centers, share.new_tensor([denoising]), masses)[0]
        model = model._replace(centers=centers, denoising=float(denoising))
    model = _without_held_out(model, n)
    # New matrices will score less clearly than these.
    some = slice(_MOST_ALONE)
    found = calibrated(
        model._scores(training.covariances[some])[None], classes.labels[some], share[some]
    )
    model = model._replace(temperature=float(found.temperatures))
    return Trained(model, training, classes, rows, share.new_zeros(0, count))
