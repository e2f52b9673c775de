"""Mixtures of elliptical Wishart distributions that share n and a family."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._arrays import as_array
from ..distributions.densities import wishart_constant
from ..errors import ConvergenceError, InputError
from ..families import DensityGenerator, StudentT
from ..families.base import above, require_density
from ..fitting.equations import balance, scale_step
from ..fitting.problem import Problem
from ..fitting.samples.matrices import MatrixSamples, MatrixView
from ..linalg.basics import (
    congruence,
    factor_logdet,
    field_size,
    hermitian,
    identity_like,
    real_entries,
)
from ..linalg.eigen import eigvalsh
from ..linalg.factor import cholesky, failed, whitener
from ..solver.collective import Ranks
from ..solver.loop import Outcome, Progress, iterate
from .scores import center_scores, forms_and_scores, precisions_and_logdets
from .subspace import Training, checked_covariances, on_channels, prepare_training

# Restarts and shared parameters see at most this many matrices for each component.
_SEARCH_SIZE = 500
_SEARCH_STEPS = 15
_MAX_ROUNDS = 8
_MAX_SEARCHES = 4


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
    """

    p: int
    channels: Tensor
    centers: Tensor
    n: float
    family: DensityGenerator
    proportions: Tensor
    n_parameters: int
    iterations: int

    def _logits(self, X: Any) -> tuple[Tensor, Tensor]:
        covariances = on_channels(checked_covariances(X, p=self.p)[0], self.channels, self.centers)
        scores = center_scores(covariances, self.centers, self.n, self.family)
        return covariances, scores + self.proportions.log()

    def logits(self, X: Any) -> Tensor:
        """``(N, components)``, whose softmax is the posterior."""
        return self._logits(X)[1]

    def score_samples(self, X: Any) -> Tensor:
        """Each matrix's log-density; low for outliers.

        It is taken against the invariant measure, so that it has no units and does not favour
        small matrices. If n ≤ p − 1 it is that of the singular law, up to a constant.
        """
        covariances, logits = self._logits(X)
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

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion; lower is better. Singular matrices take no part."""
        scores = self.score_samples(X)
        scores = scores[scores.isfinite()]
        return float(self.n_parameters * math.log(len(scores)) - 2 * scores.sum())


class _Components(NamedTuple):
    """One row for each restart."""

    centers: Tensor
    log_proportions: Tensor
    likelihood: Tensor


class _Expectation(NamedTuple):
    covariances: Tensor
    share: Tensor
    n: float
    family: DensityGenerator
    hard: bool
    tol: float

    def select(self, index: Tensor) -> Self:
        return self

    @property
    def d(self) -> Tensor:
        c, p = field_size(self.covariances), self.covariances.shape[-1]
        return self.share.new_full((), c * p * self.n)

    def unit(self) -> Tensor:
        """A centre over its typical matrix, which is not 1 for a Kotz family with a given r."""
        return self.d / self.family.typical(self.d)

    def assign(self, centers: Tensor, log_proportions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Forms and memberships ``(restarts, components, N)``, and each matrix's log-likelihood."""
        precisions, logdets = precisions_and_logdets(centers)
        traces = real_entries(precisions) @ real_entries(self.covariances).T
        q, logits = forms_and_scores(traces, logdets.unsqueeze(-1), centers, self.n, self.family)
        logits += log_proportions.unsqueeze(-1)
        best = logits.amax(1, keepdim=True)
        members = (logits == best).to(q.dtype) if self.hard else logits.sub_(best).exp_()
        if self.hard:
            members *= members.cumsum(1) == 1
        total = members.sum(1, keepdim=True)
        return q, members.div_(total), (best + total.log()).squeeze(1)

    def evaluate(self, centers: Tensor, log_proportions: Tensor, last: Tensor | float) -> Progress:
        q, members, likelihoods = self.assign(centers, log_proportions)
        likelihood = likelihoods @ self.share
        members *= self.share
        empty = (members.sum(-1) < self.share.min() / 2).any(-1)
        change = (likelihood - last).abs().masked_fill(empty, math.inf)
        components = _Components(centers, log_proportions, likelihood)
        return Progress(components, change, self.tol, (q, members, likelihoods))

    def step(self, progress: Progress, count: int) -> Progress:
        (centers, log_proportions, likelihood), (q, members, likelihoods) = (
            progress.answer,
            progress.memory,
        )
        p = centers.shape[-1]
        mass = members.sum(-1, keepdim=True)
        members, q = (members / mass).flatten(0, 1), q.flatten(0, 1)

        # Each component is one problem, and all share the matrices.
        samples = MatrixSamples(self.covariances[None], members, None, q.device, Ranks())
        problem = Problem(samples, self.family, q.new_full((), self.n))
        view = MatrixView(
            samples, identity_like(centers), None, q * scale_step(problem, q)[0].exp()
        )
        centers = balance(problem, view, view.forms).scatter.view(centers.shape)

        # An empty component starts again at a matrix that the others explain worst.
        lost = (mass.squeeze(-1) < self.share.min() / 2) | failed(cholesky(centers))
        if lost.any():
            surprise = likelihoods + self.d / (2 * p) * factor_logdet(cholesky(self.covariances))
            worst = surprise.topk(centers.shape[1], largest=False).indices
            seeds = self.covariances[worst.gather(1, (lost.cumsum(1) - 1).clamp_min(0))]
            centers = torch.where(lost[..., None, None], seeds * self.unit(), centers)
            mass = mass.masked_fill(lost.unsqueeze(-1), 1 / centers.shape[1])
        if not self.hard:
            log_proportions = mass.squeeze(-1).log().log_softmax(-1)
        return self.evaluate(centers, log_proportions, likelihood)

    def run(self, components: _Components, steps: int) -> Outcome[_Components]:
        return iterate(self, self.evaluate(*components[:2], math.inf), steps)


def _seeds(covariances: Tensor, share: Tensor, shape: tuple[int, int], generator: Any) -> Tensor:
    """k-means++, with a divergence that approximates half the squared Riemannian distance."""
    p = covariances.shape[-1]
    logdets = factor_logdet(cholesky(covariances))
    nearest, odds, chosen = math.inf * share.expand(shape[0], -1), share.expand(shape[0], -1), []
    for _ in range(shape[1]):
        index = odds.cpu().multinomial(1, generator=generator).squeeze(-1).to(share.device)
        precisions, own = precisions_and_logdets(covariances[index])
        traces = real_entries(precisions) @ real_entries(covariances).T
        gap = logdets - own.unsqueeze(-1)
        nearest = torch.minimum(nearest, p * (traces / p).log() - gap + gap.square() / (2 * p))
        # The cap keeps a few wild outliers from taking every seed.
        cap = 10 * nearest.quantile(0.9, -1, keepdim=True)
        odds = torch.minimum(nearest, cap).clamp_min(1e-12) * share
        chosen.append(index)
    return covariances[torch.stack(chosen, 1)]


def _best(components: _Components) -> _Components:
    index = components.likelihood.nan_to_num(-math.inf).argmax()[None]
    return _Components(*(part[index] for part in components))


def _shared(
    training: Training,
    rows: Tensor,
    step: _Expectation,
    components: _Components,
    n: Any,
    family: Any,
) -> tuple[_Expectation, _Components]:
    """Estimate the unknown parameters, from the memberships under the best restart."""
    centers, log_proportions, _ = _best(components)
    members = step.assign(centers, log_proportions)[1][0]
    component, row = (members > 1e-3).nonzero(as_tuple=True)
    share = members[component, row] * step.share[row]
    n, family = training.shared_parameters(rows[row], centers[0, component], share, n, family)
    new = step._replace(n=n, family=family)
    return new, components._replace(centers=components.centers * (new.unit() / step.unit()))


def _starts(step: _Expectation, shape: tuple[int, int], generator: Any) -> _Components:
    """Hard clusters from k-means++ seeds, and more without any tiny cluster of the best.

    Such a cluster may be a class or a few outliers. All starts compete once the tails are known,
    and the last ones, which are ranked first, set the tails.
    """
    uniform = step.share.new_full(shape, -math.log(shape[1]))
    found: list[_Components] = []
    for _ in range(_MAX_SEARCHES):
        seeds = _seeds(step.covariances, step.share, shape, generator)
        found = [x._replace(likelihood=x.likelihood - math.inf) for x in found]
        found.append(step.run(_Components(seeds, uniform, uniform[:, 0]), _SEARCH_STEPS).answer)
        members = step.assign(*_best(found[-1])[:2])[1][0]
        kept = members[members.sum(-1) > max(2, members.shape[1] / shape[1] / 10)].sum(0) > 0
        if kept.all() or kept.sum() < 8 * shape[1]:
            break
        share = step.share[kept]
        step = step._replace(covariances=step.covariances[kept], share=share / share.sum())
    return _Components(*map(torch.cat, zip(*found)))


@torch.no_grad()
def fit_mixture(
    X: Any,
    n_components: int,
    n: float | None = None,
    family: DensityGenerator | None = None,
    *,
    hard: bool = False,
    n_init: int = 8,
    sample_weight: Any = None,
    tol: float = 1e-4,
    max_iter: int = 1000,
    seed: int | None = None,
) -> Mixture:
    """Cluster sample covariances by expectation-maximization.

    Restarts and unknown parameters use a random subset; the best restart is finished on all.

    Args:
        X: sample covariances ``(N, p, p)``, in any units and of any rank.
        n_components: the number of clusters.
        n: the effective degrees of freedom; by default, their maximum likelihood.
        family: by default ``StudentT()``, with ν estimated.
        hard: assign each matrix to one cluster at each step, as k-means does.
        n_init: the number of k-means++ starts.
        sample_weight: ``(N,)``, non-negative.
        tol: stop when the mean log-likelihood changes by less.
        max_iter: the most steps on the whole data.
        seed: of the starts; by default torch's global generator is used.
    """
    family = require_density(family or StudentT(), "A mixture", known=False)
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
    subset, share = training.covariances[rows], training.share[rows] / training.share[rows].sum()

    step = _Expectation(subset, share, float(p), StudentT(p * p), True, tol)
    components = _starts(step, (n_init, n_components), generator)
    step, components = _shared(training, rows, step, components, n, family)
    step = step._replace(hard=hard)
    components = _best(step.run(components, _SEARCH_STEPS).answer)
    for _ in range(_MAX_ROUNDS):
        last = step.n
        step, components = _shared(training, rows, step, components, n, family)
        components = step.run(components, max_iter).answer
        if abs(step.n / last - 1) < 0.005:
            break

    step = step._replace(covariances=training.covariances, share=training.share)
    outcome = step.run(components, max_iter)
    if not outcome.converged:
        raise ConvergenceError(
            f"The mixture did not converge in {max_iter} steps: the likelihood still changes by "
            f"{float(outcome.residual):.3g}. Raise max_iter or tol; if it is infinite, a cluster "
            "keeps emptying, so ask for fewer."
        )
    centers, log_proportions, _ = outcome.answer
    free = n_components * (p + field_size(centers) * p * (p - 1) // 2 + (not hard)) - (not hard)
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
