"""A linear discriminant in the tangent space, blended with the generative scores.

The linear one learns which directions matter, but one artefact moves all its features. So a matrix
gets less of it the farther it lies from every class, and the generative scores take over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..estimators.median import weighted_quantiles
from .discriminant import Discriminant
from .discriminant_fit import Trained, train_discriminant
from .tangent import tangent_map, tangent_vectors
from .validation import as_priors_say, blend_weights

# From features, labels, weights and the inverse penalty, to coefficients and intercepts.
Regression = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]

_FOLDS = 4
# Three numbers need no more held-out matrices than this.
_ENOUGH_HELD_OUT = 250
# The shares of new matrices whose shape, and whose size, get full trust.
_TRUSTED = (0.85, 0.99)
# The blend before any data. With few matrices, the generative scores are the surer.
_BLEND = (0.75, 0.25, 1.0)
# With one matrix to a class, a centre is too noisy a frame, and the common one serves better.
_ONE_EACH = (0.25, 1.0, 1.0)
# The penalty is scikit-learn's, unless features vary by less than this within a class.
_USUAL_VARIANCE = 0.1


def _offsets(features: Tensor, means: Tensor, p: int) -> Tensor:
    """``(2, N, classes)``: squared distances from each mean, in shape and in size."""
    whole = torch.addmm(means.square().sum(-1), features, means.T, alpha=-2)
    whole += features.square().sum(-1, keepdim=True)
    of_size = (features[:, :p].sum(-1, keepdim=True) - means[:, :p].sum(-1)).square() / p
    return torch.stack([(whole - of_size).clamp_min(0), of_size])


def _trust(offsets: Tensor, reaches: Tensor) -> Tensor:
    """1 within both reaches, and falling quickly beyond."""
    ratios = torch.maximum(offsets[0] / reaches[0], offsets[1] / reaches[1])
    return (1 - ratios.amin(-1, keepdim=True).clamp_min(1)).exp()


def _terms(generative: Tensor, linear: Tensor, trust: Tensor) -> Tensor:
    return torch.stack([trust * generative, trust * linear, (1 - trust) * generative])


class TangentHead(NamedTuple):
    """What a ``CovarianceClassifier`` holds beside its ``Discriminant``.

    Attributes:
        whitener, tangent_filling: those of the tangent space.
        coef, intercept: from tangent vectors to each class's log-likelihood.
        means: the classes' mean tangent vectors.
        reaches: the squared distances from a mean, in shape and in size, that get full trust.
        blend: the weights of the generative and of the linear scores at full trust, and of the
            generative ones at none.
    """

    whitener: Tensor
    tangent_filling: float
    coef: Tensor
    intercept: Tensor
    means: Tensor
    reaches: Tensor
    blend: Tensor

    def logits(self, discriminant: Discriminant, X: Any) -> Tensor:
        inputs = discriminant._inputs(X)
        features = tangent_vectors(inputs.covariances, self.whitener, self.tangent_filling)
        trust = _trust(_offsets(features, self.means, len(self.whitener)), self.reaches)
        generative = discriminant._likelihoods(inputs.covariances)
        linear = torch.addmm(self.intercept, features, self.coef.T)
        blended = torch.tensordot(self.blend, _terms(generative, linear, trust), 1)
        return inputs.restored(blended, 0.0) + discriminant.priors.log()


class _Sample(NamedTuple):
    """Tangent vectors, their labels, and weights whose mean is 1."""

    features: Tensor
    labels: Tensor
    weights: Tensor
    classes: int

    def on(self, rows: Tensor) -> "_Sample":
        return _Sample(self.features[rows], self.labels[rows], self.weights[rows], self.classes)

    def masses(self) -> Tensor:
        return self.weights.new_zeros(self.classes).index_add_(0, self.labels, self.weights)

    def means(self) -> Tensor:
        sums = self.features.new_zeros(self.classes, self.features.shape[1])
        sums.index_add_(0, self.labels, self.features * self.weights[:, None])
        return sums / self.masses()[:, None]

    def own_offsets(self, p: int) -> Tensor:
        """``(2, N)``: each vector's ``_offsets`` from the mean of the rest of its class."""
        found = _offsets(self.features, self.means(), p)
        own = found.gather(-1, self.labels.expand(2, -1)[..., None])[..., 0]
        return own / (1 - self.weights / self.masses()[self.labels]).clamp_min(1e-3).square()

    def regressed(self, regression: Regression, inverse_penalty: float) -> tuple[Tensor, Tensor]:
        """Coefficients and intercepts that give log-likelihoods, whatever the classes' sizes."""
        middle = self.weights @ self.features / self.weights.sum()
        centred, basis = self.features - middle, None
        if len(centred) < centred.shape[1]:
            # Penalized coefficients lie in the span of the vectors.
            basis, triangle = torch.linalg.qr(centred.T)
            centred = triangle.T
        coef, intercept = regression(centred, self.labels, self.weights, inverse_penalty)
        coef = coef if basis is None else coef @ basis.T
        return coef, intercept - coef @ middle - self.masses().log()


def _reaches(sample: _Sample, paired: Tensor, p: int) -> tuple[Tensor, float]:
    """The reaches, and the usual variance of a feature within a class."""
    if not paired.any():
        return sample.weights.new_full((2,), torch.inf), _USUAL_VARIANCE
    offsets, weights = sample.own_offsets(p)[:, paired], sample.weights[paired]
    found = weighted_quantiles(offsets, weights, 0.5, *_TRUSTED).clamp_min(1e-12)
    # A few sizes can agree by chance, but none varies less than a direction of the shape does.
    variance = float(found[:, 0].sum()) / sample.features.shape[1]
    return torch.stack([found[0, 1], found[1, 2].clamp_min(9 * variance)]), variance


def _blend(
    trained: Trained, sample: _Sample, reaches: Tensor, regress: Callable[[_Sample], Any]
) -> Tensor:
    """The weights under which both kinds of held-out scores predict best."""
    folds, p = trained.classes.folds, len(trained.model.channels)
    folds = torch.where(folds < 0, folds, folds % _FOLDS)
    parts: list[tuple[Tensor, ...]] = []
    for fold in folds[trained.rows].unique():
        own, rest = folds[trained.rows] == fold, sample.on(folds != fold)
        rows, (coef, intercept) = trained.rows[own], regress(rest)
        features = sample.features[rows]
        trust = _trust(_offsets(features, rest.means(), p), reaches)
        parts.append((rows, trust, trained.logits[own], features @ coef.T + intercept))
        if sum(len(part[0]) for part in parts) >= _ENOUGH_HELD_OUT:
            break
    if not parts:
        return reaches.new_tensor(_ONE_EACH)
    rows, trust, generative, linear = map(torch.cat, zip(*parts))
    labels = sample.labels[rows]
    share = as_priors_say(labels, trained.training.share[rows], trained.model.priors)
    return blend_weights(_terms(generative, linear, trust), share.new_tensor(_BLEND), labels, share)


@torch.no_grad()
def fit_stack(
    X: Any, labels: Any, sample_weight: Any, priors: Any, regression: Regression
) -> tuple[Discriminant, TangentHead]:
    trained = train_discriminant(X, labels, None, None, priors, sample_weight, "auto")
    model, training, classes = trained[:3]
    space, p = tangent_map(training), len(model.channels)
    features = tangent_vectors(training.given, space.whitener, space.filling)
    weights = as_priors_say(classes.labels, training.share, model.priors) * len(features)
    sample = _Sample(features, classes.labels, weights, len(classes.counts))

    reaches, variance = _reaches(sample, classes.folds >= 0, p)
    inverse_penalty = max(1.0, _USUAL_VARIANCE / variance)
    trust = _trust(sample.own_offsets(p)[..., None], reaches)[:, 0]
    sample = sample._replace(weights=sample.weights * trust.clamp_min(1e-3))

    def regress(some: _Sample) -> tuple[Tensor, Tensor]:
        return some.regressed(regression, inverse_penalty)

    blend = _blend(trained, sample, reaches, regress)
    linear = *regress(sample), sample.means()
    return model, TangentHead(space.whitener, space.filling, *linear, reaches, blend)
