"""Maximum likelihood for n and the family's parameters, alternating with the scatter.

Given the scatter's shape the likelihood depends on K numbers, so Newton's method on it is cheap.
Its coordinates are a scale, then log(n − p + 1) if n is unknown, then the family's own.
"""

import functools
import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..distributions.densities import determinant_power, vector_constant, wishart_constant
from ..families.base import SMALLEST_FORM, Coordinate
from ..linalg.basics import factor_logdet, hermitian
from ..linalg.eigen import eigh
from ..solver.loop import Outcome, Progress, choose, iterate, take
from .methods import solve
from .problem import Estimate, Problem
from .samples import Frame
from .settings import Settings

LOG_N_RANGE = (-12.0, 18.0)
_SPACING = 1e-5
_ON_BOUND = 1e-12
_LEAST_DAMPING = 1e-8
_MAX_ROUNDS = 200
_MAX_NEWTON_STEPS = 25


def n_is_unbounded(coordinate: Any) -> Any:
    """Whether n's coordinate, a tensor or an array, has run to an end of its range."""
    return (coordinate <= LOG_N_RANGE[0]) | (coordinate >= LOG_N_RANGE[1])


@functools.cache
def _as_rows(layout: tuple[Coordinate, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(layout, dtype=torch.float64, device=device).T


def _layout(problem: Problem) -> Tensor:
    """A row for each field of ``Coordinate``. It is sent to a device only once."""
    degrees = [Coordinate(0.0, *LOG_N_RANGE)] if problem.n is None else []
    layout = Coordinate(0.0, -math.inf, math.inf), *degrees, *problem.family.coordinates()
    return _as_rows(layout, problem.samples.device)


def filled(problem: Problem, values: list[Tensor]) -> Problem:
    """The problem with its unknowns at these coordinates, the scale's left out."""
    if problem.n is None:
        problem, values = problem._replace(n=values[0].exp() + (problem.samples.p - 1)), values[1:]
    return problem._replace(family=problem.density.at_coordinates(values, problem.d))


def completed(problem: Problem, coordinates: Tensor) -> Problem:
    return filled(problem, list(coordinates.split(1, -1))[1:])


class Profile(NamedTuple):
    """The likelihood at one shape: traces over their geometric mean, and the matching log det."""

    problem: Problem
    traces: Tensor
    logdet: Tensor

    @classmethod
    def at(cls, problem: Problem, frame: Frame) -> Self:
        return cls.of(problem, problem.samples.view(frame).forms, frame.whitener)

    @classmethod
    def of(cls, problem: Problem, forms: Tensor, whitener: Tensor) -> Self:
        level = problem.samples.mean_log(forms)
        p, c = problem.samples.p, problem.samples.c
        logdet = p * (level - math.log(c)) - factor_logdet(whitener).unsqueeze(-1)
        return cls(problem, forms.clamp_min(SMALLEST_FORM) * (-level).exp(), logdet)

    def select(self, index: Tensor) -> Self:
        return type(self)(self.problem.select(index), *take((self.traces, self.logdet), index))

    def log_likelihood(self, coordinates: Tensor) -> Tensor:
        problem = completed(self.problem, coordinates)
        family, samples, n, d = problem.density, problem.samples, problem.n, problem.d
        assert n is not None
        p, c = samples.p, samples.c
        log_stretch = _log_stretch(self.problem, problem, coordinates)
        value = samples.mean(family.log_h(self.traces * log_stretch.exp(), d))
        value = value + d / 2 * (log_stretch - math.log(c))
        if problem.mean_logdet is None:
            return (value + vector_constant(family, d, c)).squeeze(-1)
        value = value + determinant_power(n, p, c) * (problem.mean_logdet - self.logdet)
        return (value + wishart_constant(family, n, p, c)).squeeze(-1)

    def score(self, coordinates: Tensor, create_graph: bool = True) -> tuple[Tensor, Tensor]:
        """The log-likelihood and its gradient."""
        value = self.log_likelihood(coordinates)
        (gradient,) = torch.autograd.grad(value.sum(), coordinates, create_graph=create_graph)
        return value, self.problem.samples.ranks.mean(gradient)

    def start(self) -> Tensor:
        """Match moments."""
        problem, p, c = self.problem, self.problem.samples.p, self.problem.samples.c
        sensitivity = _layout(problem)[0]
        lower, upper = _bounds(problem)
        start = self.logdet.new_zeros(len(self.logdet), len(lower))
        if problem.mean_logdet is not None:
            # The shapes scatter about the centre by (their dimension) / (cn), for large n.
            gap = self.logdet - p * math.log(p) - problem.mean_logdet
            freedom = p + c * p * (p - 1) / 2 - 1
            start[:, 1:2] = (freedom / (c * gap.clamp_min(1e-6)) - (p - 1) / 2).clamp_min(0.5).log()
        known = completed(problem, start.clamp(lower, upper))
        spread = problem.samples.mean(self.traces.log().clamp_min(-30).square())
        dispersion = (spread / (known.d / 2).polygamma(1)).clamp_min(1.01).log()
        start = (start + sensitivity * dispersion).clamp(lower, upper)
        if not problem.family.unknowns():
            start[:, :1] = (known.d / known.family.typical(known.d)).log()
        return start


def _log_stretch(problem: Problem, known: Problem, coordinates: Tensor) -> Tensor:
    """Measuring the scale from the family's own straightens the valley that Newton follows."""
    anchor = known.family.typical(known.d) if problem.family.unknowns() else known.d
    return anchor.log() - coordinates[..., :1]


def _scale_variance(problem: Problem, coordinates: Tensor, inverse: Tensor) -> Tensor:
    """The variance of the log scale from one sample, which unknown parameters increase."""
    with torch.enable_grad():
        leaf = coordinates.clone().requires_grad_()
        stretch = _log_stretch(problem, completed(problem, leaf), leaf)
        (slope,) = torch.autograd.grad(stretch.sum(), leaf)
    return (slope.unsqueeze(1) @ inverse @ slope.unsqueeze(-1)).flatten()


class Curvature(NamedTuple):
    value: Tensor
    step: Tensor
    decrement: Tensor
    # The inverse of minus the Hessian, zero in each coordinate that rests on a bound.
    inverse: Tensor


def _bounds(problem: Problem) -> tuple[Tensor, Tensor]:
    _, lower, upper, can_collapse = _layout(problem)
    if problem.free_location:
        largest_share = -problem.samples.least(-problem.samples.shares().detach())
        safe = (1.5 * largest_share).log().neg().clamp_min(0.1)
        upper = torch.where(can_collapse > 0, torch.minimum(upper, safe), upper)
    return lower, upper


def _inverse(hessian: Tensor, free: Tensor) -> Tensor:
    both = free.unsqueeze(-1) & free.unsqueeze(-2)
    hessian = torch.where(both, hessian, torch.diag_embed(~free).to(hessian.dtype))
    values, vectors = eigh(hessian.nan_to_num(0, 0, 0))
    # Absolute values make it an ascent where the likelihood is not concave.
    return (vectors / values.abs().clamp_min(1e-12).unsqueeze(-2)) @ vectors.mT * both


def sensitivity(profile: Profile, coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """How a maximum moves: with the score ``(B, J, J)``, and with each log trace ``(B, J, K)``."""
    with torch.enable_grad():
        leaves = coordinates.detach().requires_grad_(), profile.traces.detach().requires_grad_()
        _, score = profile._replace(traces=leaves[1]).score(leaves[0])
        rows = [torch.autograd.grad(x, leaves, retain_graph=True) for x in score.sum(0)]
    hessian, slopes = (torch.stack(parts, 1) for parts in zip(*rows))
    lower, upper = _bounds(profile.problem)
    inverse = _inverse(
        hessian, (coordinates > lower + _ON_BOUND) & (coordinates < upper - _ON_BOUND)
    )
    return inverse, inverse.bmm(slopes).mul_(profile.traces.detach().unsqueeze(1))


def curvature(profile: Profile, coordinates: Tensor) -> Curvature:
    size = coordinates.shape[1]
    # Differences of the gradient cost half of a second backward pass, and only set the step.
    steps = _SPACING * torch.eye(size + 1, size, dtype=coordinates.dtype, device=coordinates.device)
    with torch.enable_grad():
        leaf = (coordinates.detach() + steps.unsqueeze(1)).requires_grad_()
        values, gradients = profile.score(leaf, create_graph=False)
    value, gradient = values[-1].detach(), gradients[-1]
    hessian = hermitian((gradients[:-1] - gradient).transpose(0, 1)) / _SPACING
    lower, upper = _bounds(profile.problem)
    free = ~(((coordinates <= lower) & (gradient < 0)) | ((coordinates >= upper) & (gradient > 0)))
    inverse = _inverse(hessian, free)
    step = (inverse @ gradient.unsqueeze(-1)).squeeze(-1)
    return Curvature(value, step, (step * gradient).sum(-1).abs().sqrt(), inverse)


def _rounding(problem: Problem, coordinates: Tensor) -> Tensor:
    """A bound on the noise in the likelihood and its score, both differences of large terms."""
    known = completed(problem, coordinates)
    return (1e-13 * known.density.magnitude(known.d)).reshape(-1).expand(len(coordinates))


class _Newton(NamedTuple):
    profile: Profile
    tol: float

    def select(self, index: Tensor) -> Self:
        return self._replace(profile=self.profile.select(index))

    def report(self, coordinates: Tensor, local: Curvature, damping: Tensor) -> Progress:
        noise = _rounding(self.profile.problem, coordinates)
        residual = local.decrement.masked_fill(damping < _LEAST_DAMPING, torch.nan)
        tolerance = (10 * noise).clamp_min(self.tol)
        return Progress(coordinates, residual, tolerance, (local, damping, noise))

    def step(self, progress: Progress, count: int) -> Progress:
        coordinates, (local, damping, noise) = progress.answer, progress.memory
        length = damping / (local.step.abs().amax(-1) / 2).clamp_min(1)
        trial = coordinates + local.step * length.unsqueeze(-1)
        trial = trial.clamp(*_bounds(self.profile.problem))
        found = curvature(self.profile, trial)
        lowest = local.value - 1e-13 * local.value.abs() - noise
        better = (found.value >= lowest) & found.decrement.isfinite()
        moved, kept = (trial, found, (4 * damping).clamp_max(1)), (coordinates, local, damping / 4)
        return self.report(*choose(better, moved, kept))


def with_best_unknowns(problem: Problem, forms: Tensor) -> Problem:
    """The problem with the family under which these forms are likeliest, at any scale."""
    if not problem.has_unknowns:
        return problem
    profile = Profile.of(problem, forms, forms.new_ones(len(forms), 1, 1))
    with torch.no_grad():
        fixed = profile._replace(traces=profile.traces.detach())
        start, newton = fixed.start(), _Newton(fixed, 1e-9)
        local = curvature(fixed, start)
        first = newton.report(start, local, torch.ones_like(local.value))
        coordinates = iterate(newton, first, 2 * _MAX_NEWTON_STEPS).answer
    if forms.requires_grad:
        _, score = profile.score(coordinates.clone().requires_grad_())
        step = (curvature(fixed, coordinates).inverse @ score.unsqueeze(-1)).squeeze(-1)
        coordinates = coordinates + (step - step.detach())
    return completed(problem, coordinates)


class _Alternation(NamedTuple):
    problem: Problem
    settings: Settings

    def select(self, index: Tensor) -> Self:
        return self._replace(problem=self.problem.select(index))

    def evaluate(self, coordinates: Tensor, frame: Frame, spent: Tensor | int) -> Progress:
        problem, tol = self.problem, self.settings.tolerance(self.problem.samples.result_dtype)
        inner = solve(completed(problem, coordinates), frame, self.settings)
        frame = inner.answer.frame
        if problem.shrinkage is None and problem.samples.is_complete:
            # The solver's forms are the plain ones, which spares a pass over the data.
            profile = Profile.of(problem, inner.answer.forms, frame.whitener)
        else:
            profile = Profile.at(problem, frame)
        local = curvature(profile, coordinates)
        residual = local.decrement.masked_fill(~inner.converged, torch.nan)
        answer = inner.answer, coordinates, spent + inner.iterations, local.inverse
        memory = profile.traces, profile.logdet, local
        tolerance = (100 * _rounding(problem, coordinates)).clamp_min(10 * tol)
        return Progress(answer, residual, tolerance, memory)

    def step(self, progress: Progress, count: int) -> Progress:
        estimate, coordinates, spent, _ = progress.answer
        traces, logdet, local = progress.memory
        tol = self.settings.tolerance(self.problem.samples.result_dtype)
        newton = _Newton(Profile(self.problem, traces, logdet), tol)
        first = newton.report(coordinates, local, torch.ones_like(local.value))
        found = iterate(newton, first, _MAX_NEWTON_STEPS)
        return self.evaluate(found.answer, estimate.frame, spent + found.iterations)


def solve_with_unknowns(problem: Problem, frame: Frame, settings: Settings) -> Outcome[Estimate]:
    alternation = _Alternation(problem, settings._replace(method="auto", keep_history=False))
    first = alternation.evaluate(Profile.at(problem, frame).start(), frame, 0)
    outcome = iterate(alternation, first, min(settings.budget, _MAX_ROUNDS), settings.keep_history)
    estimate, coordinates, spent, inverse = outcome.answer
    outcome = outcome._replace(answer=estimate, iterations=spent)
    if settings.method != "auto":
        final = solve(completed(problem, coordinates), frame, settings)
        outcome = final._replace(converged=final.converged & outcome.converged)
    variance = _scale_variance(problem, coordinates, inverse)
    found = outcome.answer._replace(coordinates=coordinates, scale_variance=variance)
    return outcome._replace(answer=found)
