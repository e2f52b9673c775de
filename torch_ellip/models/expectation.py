"""Expectation-maximization for a mixture, from several starts at once."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..families import DensityGenerator
from ..fitting.equations import balance, scale_step
from ..fitting.problem import Problem
from ..fitting.samples.matrices import MatrixSamples, MatrixView
from ..linalg.basics import field_size, identity_like, real_entries
from ..linalg.factor import cholesky, failed
from ..solver.collective import Ranks
from ..solver.loop import Outcome, Progress, iterate, map_tensors
from .scores import forms_and_scores, precisions_and_logdets

# The most pairs of a matrix and a component that several starts hold together.
_PAIRS = 2**18


class Components(NamedTuple):
    """One row for each restart."""

    centers: Tensor
    log_proportions: Tensor
    likelihood: Tensor

    def best(self) -> "Components":
        index = self.likelihood.nan_to_num(-math.inf).argmax()[None]
        return Components(*(part[index] for part in self))


class Expectation(NamedTuple):
    """A matrix whose log-likelihood is below ``floor`` is an outlier: it joins no component, and
    counts as if it were at the floor, so that it cannot draw one to itself.
    """

    covariances: Tensor
    logdets: Tensor
    share: Tensor
    n: float
    family: DensityGenerator
    hard: bool
    tol: float
    floor: float = -math.inf

    def on(self, rows: Tensor, share: Tensor) -> Self:
        own = self.covariances[rows], self.logdets[rows], share / share.sum()
        return self._replace(covariances=own[0], logdets=own[1], share=own[2])

    def select(self, index: Tensor) -> Self:
        return self

    @property
    def d(self) -> Tensor:
        c, p = field_size(self.covariances), self.covariances.shape[-1]
        return self.share.new_full((), c * p * self.n)

    def unit(self) -> Tensor:
        """A centre over its typical matrix, which is not 1 for a Kotz family with a given r."""
        return self.d / self.family.typical(self.d)

    def logits(self, centers: Tensor) -> tuple[Tensor, Tensor]:
        """Forms, and log-likelihoods against the invariant measure: ``(..., components, N)``."""
        precisions, logdets = precisions_and_logdets(centers)
        traces = real_entries(precisions) @ real_entries(self.covariances).T
        q, logits = forms_and_scores(traces, logdets.unsqueeze(-1), centers, self.n, self.family)
        return q, logits.add_(self.logdets, alpha=field_size(centers) * self.n / 2)

    def assign(self, centers: Tensor, log_proportions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Forms and memberships ``(restarts, components, N)``, and each matrix's log-likelihood."""
        q, logits = self.logits(centers)
        logits += log_proportions.unsqueeze(-1)
        best = logits.amax(1, keepdim=True)
        members = (logits == best).to(q.dtype) if self.hard else logits.sub_(best).exp_()
        if self.hard:
            members *= members.cumsum(1) == 1
        total = members.sum(1, keepdim=True)
        likelihoods = best + total.log()
        return q, members.mul_((likelihoods >= self.floor) / total), likelihoods.squeeze(1)

    def evaluate(self, centers: Tensor, log_proportions: Tensor, last: Tensor | float) -> Progress:
        q, members, likelihoods = self.assign(centers, log_proportions)
        likelihood = likelihoods.clamp_min(self.floor) @ self.share
        members *= self.share
        empty = (members.sum(-1) < self.share.min() / 2).any(-1)
        change = (likelihood - last).abs().masked_fill(empty, math.inf)
        components = Components(centers, log_proportions, likelihood)
        return Progress(components, change, self.tol, (q, members, likelihoods))

    def _centers(self, members: Tensor, q: Tensor) -> Tensor:
        """Each component is one problem, and all share the matrices."""
        samples = MatrixSamples(self.covariances[None], members, None, q.device, Ranks())
        problem = Problem(samples, self.family, q.new_full((), self.n))
        forms = q * scale_step(problem, q)[0].exp()
        view = MatrixView(samples, identity_like(self.covariances), None, forms)
        return balance(problem, view, forms).scatter

    def step(self, progress: Progress, count: int) -> Progress:
        (centers, log_proportions, likelihood), (q, members, likelihoods) = (
            progress.answer,
            progress.memory,
        )
        mass = members.sum(-1, keepdim=True)
        members, q = (members / mass).flatten(0, 1), q.flatten(0, 1)

        size = max(1, _PAIRS // 4 // q.shape[-1])
        parts = map(self._centers, members.split(size), q.split(size))
        centers = torch.cat(list(parts)).view(centers.shape)

        # An empty component starts again at a matrix that the others explain worst.
        lost = (mass.squeeze(-1) < self.share.min() / 2) | failed(cholesky(centers))
        if lost.any():
            worst = likelihoods.topk(centers.shape[1], largest=False).indices
            seeds = self.covariances[worst.gather(1, (lost.cumsum(1) - 1).clamp_min(0))]
            centers = torch.where(lost[..., None, None], seeds * self.unit(), centers)
            mass = mass.masked_fill(lost.unsqueeze(-1), 1 / centers.shape[1])
        if not self.hard:
            log_proportions = mass.squeeze(-1).log().log_softmax(-1)
        return self.evaluate(centers, log_proportions, likelihood)

    def run(self, components: Components, steps: int) -> Outcome[Components]:
        size = max(1, _PAIRS // (components.centers.shape[1] * len(self.share)))
        starts = zip(components.centers.split(size), components.log_proportions.split(size))
        outcomes = [iterate(self, self.evaluate(*start, math.inf), steps) for start in starts]
        return map_tensors(lambda *parts: torch.cat(parts), *outcomes)
