"""Mixtures of elliptical Wishart distributions that share n and a family."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_array
from .._typing import ArrayLike
from ..distributions.densities import wishart_constant
from ..errors import ConvergenceError, InputError
from ..families import BetaPrime, DensityGenerator
from ..families.base import above, require_density
from ..linalg.basics import (
    congruence,
    factor_logdet,
    field_size,
    hermitian,
    hermitian_dimension,
)
from ..linalg.eigen import eigvalsh
from ..linalg.factor import cholesky, whitener
from .expectation import Components, Expectation
from .inputs import Inputs, model_inputs
from .scores import center_scores
from .search import SEARCH_STEPS, best_start, improved, outlying
from .subspace import Training, prepare_training

# Restarts and shared parameters see at most this many matrices for each component.
_SEARCH_SIZE = 500
_MAX_ROUNDS = 8
_OUTLIER_MARGIN = 30.0
# The n of clusters whose members are all equal.
_EXACT_N = 1e6


class Mixture(NamedTuple):
    """A fitted mixture.

    Attributes:
        p: the size of its input.
        channels: the independent channels, on which it works.
        centers: the components' centres on those channels, at the covariances' scale.
        n: the effective degrees of freedom.
        family: the family, with estimated parameters filled in.
        proportions: the components' prior probabilities; equal for hard assignments.
        n_parameters: the free parameters, for ``bic``.
        iterations: the steps taken on the whole data.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> y = np.arange(40) % 2
        >>> C[y == 1, 0, 0] *= 9
        >>> te.models.fit_mixture(C, 2, seed=0).score_samples(C).shape
        torch.Size([40])
    """

    p: int
    channels: Tensor
    centers: Tensor
    n: float
    family: DensityGenerator
    proportions: Tensor
    n_parameters: int
    iterations: int

    def _scores(self, X: Any) -> tuple[Inputs, Tensor]:
        inputs = model_inputs(X, self.p, self.channels, self.centers[0])
        return inputs, center_scores(inputs.covariances, self.centers, self.n, self.family)

    def logits(self, X: ArrayLike) -> Tensor:
        """``(N, components)``, whose softmax is the posterior: the proportions, for no data."""
        inputs, scores = self._scores(X)
        return inputs.restored(scores, 0.0) + self.proportions.log()

    def labels(self, X: ArrayLike) -> Tensor:
        """The likeliest component of each matrix; −1 for no data."""
        inputs, scores = self._scores(X)
        return inputs.restored((scores + self.proportions.log()).max(-1).indices, -1)

    def score_samples(self, X: ArrayLike) -> Tensor:
        """Each matrix's log-density; low for outliers, and −∞ for no data.

        It is taken against the invariant measure, so that it has no units and does not favour
        small matrices. If n ≤ p − 1 it is that of the singular law, up to a constant.
        """
        inputs, scores = self._scores(X)
        found = self._log_densities(inputs.covariances, scores + self.proportions.log())
        return inputs.restored(found, -math.inf)

    def _log_densities(self, covariances: Tensor, logits: Tensor) -> Tensor:
        c, p, value = field_size(self.centers), len(self.channels), logits.logsumexp(-1)
        if self.n <= p - 1:
            inverse = whitener(self.centers.mean(0))
            values = eigvalsh(hermitian(congruence(inverse, covariances)))
            volume = values.topk(math.ceil(self.n)).values.clamp_min(0).log().mean(-1)
            return value + c * self.n / 2 * (p * volume - factor_logdet(inverse))
        logdets = factor_logdet(cholesky(covariances)).nan_to_num(-math.inf) + p * math.log(self.n)
        n = value.new_full((), self.n)
        constant = wishart_constant(self.family.in_double(value.device), n, p, c)
        return value + c * self.n / 2 * logdets + constant

    def bic(self, X: ArrayLike) -> float:
        """The Bayesian information criterion; lower is better. Singular matrices take no part."""
        scores = self.score_samples(X)
        scores = scores[scores.isfinite()]
        return float(self.n_parameters * math.log(len(scores)) - 2 * scores.sum())


def _with_shared_parameters(
    training: Training, rows: Tensor, step: Expectation, components: Components, n: Any, family: Any
) -> tuple[Expectation, Components]:
    """Estimate the unknown parameters from the memberships, and set the floor to suit them."""
    centers, log_proportions, _ = components
    members = step.assign(centers, log_proportions)[1][0]
    component, row = (members > 1e-3).nonzero(as_tuple=True)
    share = members[component, row] * step.share[row]
    n, family = training.shared_parameters(
        rows[row], centers[0, component], share, n, family, _EXACT_N
    )
    new = step._replace(n=n, family=family)
    centers = centers * (new.unit() / step.unit())
    if step.floor > -math.inf:
        # Under the model, a log-likelihood lies about half the dimension below its peak.
        margin = hermitian_dimension(centers) + _OUTLIER_MARGIN
        new = new._replace(floor=outlying(new.assign(centers, log_proportions)[2], margin))
    return new, components._replace(centers=centers)


def _with_the_worst(
    everyone: Expectation, rows: Tensor, components: Components
) -> tuple[Tensor, Tensor]:
    """The rows to search, and their shares. A random subset could miss a small cluster."""
    share = everyone.share
    if len(rows) == len(share):
        return rows, share[rows]
    worst = everyone.assign(*components[:2])[2][0].topk(_SEARCH_SIZE, largest=False).indices
    rows = rows[~torch.isin(rows, worst)]
    stand_ins = share[rows] * ((1 - share[worst].sum()) / share[rows].sum())
    return torch.cat([rows, worst]), torch.cat([stand_ins, share[worst]])


@torch.no_grad()
def fit_mixture(
    X: ArrayLike,
    n_components: int,
    n: float | None = None,
    family: DensityGenerator | None = None,
    *,
    hard: bool = False,
    n_init: int = 8,
    sample_weight: ArrayLike | None = None,
    tol: float = 1e-4,
    max_iter: int = 1000,
    seed: int | None = None,
) -> Mixture:
    """Cluster sample covariances by expectation-maximization.

    Restarts, swaps of components and unknown parameters use a subset; the best mixture is finished
    on all. With the default family, matrices that no component explains take no part in the fit.

    Args:
        X: sample covariances ``(N, p, p)``, in any units and of any rank.
        n_components: the number of clusters.
        n: the effective degrees of freedom; by default, their maximum likelihood.
        family: by default ``BetaPrime()``, with both its tails estimated.
        hard: assign each matrix to one cluster at each step, as k-means does.
        n_init: the number of k-means++ starts.
        sample_weight: ``(N,)``, non-negative.
        tol: stop when the mean log-likelihood changes by less.
        max_iter: the most steps on the whole data.
        seed: of the starts; by default torch's global generator is used.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> y = np.arange(40) % 2
        >>> C[y == 1, 0, 0] *= 9
        >>> te.models.fit_mixture(C, 2, seed=0).labels(C).bincount()
        tensor([20, 20])
    """
    trims = family is None
    family = require_density(family or BetaPrime(), "A mixture", known=False)
    n, X = above(n, 0, "n", "positive"), as_array(X, "X")
    if min(n_components, n_init, max_iter) < 1:
        raise InputError("n_components, n_init and max_iter must be at least 1.")
    training = prepare_training(X, sample_weight, n_components)
    count, p = training.covariances.shape[:2]
    if count < n_components:
        raise InputError(f"{count} matrices cannot form {n_components} clusters. Ask for fewer.")
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    rows = torch.randperm(count, generator=generator, device="cpu")
    rows = rows[: _SEARCH_SIZE * max(n_components, 8)].to(training.share.device)
    logdets, mild = factor_logdet(cholesky(training.covariances)), BetaPrime(p * p / 4, p * p / 4)
    everyone = Expectation(training.covariances, logdets, training.share, float(p), mild, True, tol)

    step = everyone.on(rows, training.share[rows])
    step, components = best_start(step, (n_init, n_components), generator, trims)
    step, components = _with_shared_parameters(training, rows, step, components, n, family)
    # The search is soft: with equal proportions it would split a large cluster and miss a small.
    step = step._replace(hard=False)
    everyone = step._replace(
        covariances=training.covariances, logdets=logdets, share=training.share
    )
    rows, share = _with_the_worst(everyone, rows, components)
    step = everyone.on(rows, share)
    components = step.run(components, SEARCH_STEPS).answer
    for _ in range(_MAX_ROUNDS):
        last, swapped = step.n, False
        for _ in range(n_components):
            if (better := improved(step, components, generator)) is None:
                break
            components, swapped = step.run(better, SEARCH_STEPS).answer, True
        step, components = _with_shared_parameters(training, rows, step, components, n, family)
        components = step.run(components, max_iter).answer
        if abs(step.n / last - 1) < 0.005 and not swapped:
            break

    step = step._replace(covariances=training.covariances, logdets=logdets, share=training.share)
    if hard:
        equal = torch.zeros_like(components.log_proportions).log_softmax(-1)
        step, components = step._replace(hard=True), components._replace(log_proportions=equal)
    outcome = step.run(components, max_iter)
    if not outcome.converged:
        raise ConvergenceError(
            f"The mixture did not converge in {max_iter} steps: the likelihood still changes by "
            f"{float(outcome.residual):.3g}. Raise max_iter or tol; if it is infinite, a cluster "
            "keeps emptying, so ask for fewer."
        )
    centers, log_proportions, _ = outcome.answer
    free = n_components * (hermitian_dimension(centers) + (not hard)) - (not hard)
    free += (training.known_n(n) is None) + len(family.coordinates())
    return Mixture(
        X.shape[-1],
        training.channels,
        centers[0],
        step.n,
        step.family,
        log_proportions[0].exp(),
        free,
        int(outcome.iterations),
    )
