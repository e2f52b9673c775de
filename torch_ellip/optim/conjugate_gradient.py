"""The one conjugate gradient, as a batch of independent state machines.

Each ``advance`` evaluates the loss once. One problem may then start a new direction while its
neighbour goes on with its line search, so nothing waits for the device or for a neighbour.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..solver.loop import choose, either, per_problem

Vector = tuple[Tensor, ...]
# A point's loss, one per problem, and its Euclidean gradient.
Objective = Callable[[Vector], tuple[Tensor, Vector]]

RULES = ("hestenes-stiefel", "polak-ribiere", "fletcher-reeves")
_DECREASE = 1e-4
_CURVATURE = 0.25
_PATIENT_TRIALS = 8
_MAX_TRIALS = 30
_MAX_FAILURES = 3


class Space(NamedTuple):
    """A product of manifolds. ``rates`` divides the metric of each, as a learning rate would."""

    manifolds: Sequence[Any]
    rates: Sequence[float]
    batch_dims: int

    def inner(self, x: Vector, u: Vector, v: Vector | None = None) -> Tensor:
        terms = []
        for i, (manifold, rate) in enumerate(zip(self.manifolds, self.rates)):
            value = manifold.inner(x[i], u[i], None if v is None else v[i]).real
            axes = tuple(range(self.batch_dims - value.ndim, 0))
            total = value.double().sum(axes) if axes else value.double()
            terms.append(total if rate == 1 else total / rate)
        return functools.reduce(torch.add, terms)

    def gradient(self, x: Vector, euclidean: Vector) -> Vector:
        parts = zip(self.manifolds, self.rates, x, euclidean)
        return tuple(manifold.egrad2rgrad(point, g) * rate for manifold, rate, point, g in parts)

    def move(self, x: Vector, u: Vector, v: Vector) -> tuple[Vector, Vector]:
        moved = [manifold.retr_transp(*parts) for manifold, *parts in zip(self.manifolds, x, u, v)]
        return tuple(y for y, _ in moved), tuple(w for _, w in moved)


def scaled(factor: Tensor, u: Vector) -> Vector:
    return tuple(per_problem(factor, part).to(part.dtype.to_real()) * part for part in u)


def _combine(beta: Tensor, direction: Vector, gradient: Vector) -> Vector:
    return tuple(d - g for d, g in zip(scaled(beta, direction), gradient))


class Bracket(NamedTuple):
    """The line search: the next trial step, and the steps known to be too short and too long."""

    step: Tensor
    low: Tensor
    low_slope: Tensor
    high: Tensor
    high_slope: Tensor
    trials: Tensor


def _open_bracket(step: Tensor, slope: Tensor) -> Bracket:
    zero = torch.zeros_like(slope)
    return Bracket(step.nan_to_num(0, 0), zero, slope, zero + torch.inf, zero, zero)


class Search(NamedTuple):
    point: Vector
    loss: Tensor
    gradient: Vector
    gradient_norm2: Tensor
    direction: Vector
    slope: Tensor
    curvature: Tensor
    bracket: Bracket
    noise: Tensor
    failures: Tensor

    @property
    def stalled(self) -> Tensor:
        return self.failures >= _MAX_FAILURES


def _rounding(loss: Tensor, point: Vector) -> Tensor:
    return 16 * max(torch.finfo(part.dtype).eps for part in point) * loss.abs()


def aim(
    space: Space,
    point: Vector,
    loss: Tensor,
    gradient: Vector,
    direction: Vector,
    curvature: Tensor,
    noise: Tensor,
    gradient_norm2: Tensor,
) -> Search:
    """Begin a line search, along the steepest descent if ``direction`` does not descend.

    ``curvature`` guesses the second derivative along a unit vector; 0 tries a step of length 1.
    """
    slope, norm2 = space.inner(point, gradient, direction), space.inner(point, direction)
    descends = -slope > 1e-6 * (gradient_norm2 * norm2).sqrt()
    given = direction, slope, norm2
    direction, slope, norm2 = either(
        descends,
        lambda: given,
        lambda: (tuple(-g for g in gradient), -gradient_norm2, gradient_norm2),
    )
    step = torch.where(curvature > 0, -slope / (curvature * norm2), norm2.rsqrt())
    bracket = _open_bracket(step, slope)
    noise = torch.maximum(noise, _rounding(loss, point))
    return Search(
        point,
        loss,
        gradient,
        gradient_norm2,
        direction,
        slope,
        curvature,
        bracket,
        noise,
        bracket.trials,
    )


def _narrow(search: Search, slope: Tensor, decreased: Tensor) -> Bracket:
    """Choose the next trial from slopes, which stay informative when values drown in rounding."""
    step, low, low_slope, high, high_slope, trials = search.bracket
    short = decreased & (slope < 0)
    low, low_slope = choose(short, (step, slope), (low, low_slope))
    high, high_slope = choose(short, (high, high_slope), (step, slope))
    crossing = (low_slope / (low_slope - high_slope)).clamp(0.001, 0.95)
    crossing = torch.where(trials > 1, crossing.clamp(0.1, 0.5), crossing)
    crossing = torch.where(decreased, crossing, crossing.clamp_max(0.5))
    inside = low + (high - low) * torch.where(high_slope > 0, crossing, 0.1)
    growth = torch.where(slope > search.slope, search.slope / (search.slope - slope), 10)
    step = torch.where(high.isfinite(), inside, step * growth.clamp(1.1, 100))
    return Bracket(step, low, low_slope, high, high_slope, trials + 1)


def _beta(rule: str, search: Search, norm2: Tensor, overlap: Tensor, slope: Tensor) -> Tensor:
    if rule == "fletcher-reeves":
        # Powell's restart; the other two rules restart by themselves when progress stops.
        return torch.where(overlap.abs() < 0.5 * norm2, norm2 / search.gradient_norm2, 0)
    below = slope - search.slope if rule == "hestenes-stiefel" else search.gradient_norm2
    return ((norm2 - overlap) / below).nan_to_num(0, 0).clamp_min(0)


def advance(
    space: Space, objective: Objective, search: Search, rule: str, restart: bool = False
) -> tuple[Search, Tensor]:
    """Try one step for every problem. Also returns which problems took it."""
    point, direction = trial(space, search.point, search.direction, search.bracket.step)
    return conclude(space, search, point, direction, *objective(point), rule, restart)


def trial(space: Space, point: Vector, direction: Vector, step: Tensor) -> tuple[Vector, Vector]:
    """The point to try, and the direction there."""
    return space.move(point, scaled(step, direction), direction)


def conclude(
    space: Space,
    search: Search,
    point: Vector,
    direction: Vector,
    loss: Tensor,
    euclidean: Vector,
    rule: str,
    restart: bool = False,
) -> tuple[Search, Tensor]:
    """Accept the ``trial``, or narrow the line search."""
    step, trials = search.bracket.step, search.bracket.trials
    finite = loss.isfinite()
    # Geometry at a point where the loss failed may fail too.
    point = choose(finite, point, search.point)
    gradient = space.gradient(point, euclidean)
    norm2, slope = space.inner(point, gradient), space.inner(point, gradient, direction)
    finite = finite & norm2.isfinite()
    slope = slope.masked_fill(~finite, torch.nan)

    fall = search.loss - loss
    wanted = -_DECREASE * step * search.slope
    decreased = finite & (fall >= wanted - search.noise)
    flat = slope.abs() <= -_CURVATURE * search.slope
    accepted = decreased & (flat | ((trials >= _PATIENT_TRIALS) & (fall > search.noise)))

    def onward() -> Search:
        _, old_gradient = space.move(search.point, scaled(step, search.direction), search.gradient)
        beta = _beta(rule, search, norm2, space.inner(point, gradient, old_gradient), slope)
        curvature = (slope - search.slope) / (step * space.inner(point, direction))
        combined = _combine(beta * (not restart), direction, gradient)
        return aim(space, point, loss, gradient, combined, curvature, search.noise, norm2)

    def retry() -> Search:
        return either(
            trials >= _MAX_TRIALS,
            lambda: _begin_again(search, fall),
            lambda: search._replace(bracket=_narrow(search, slope, decreased)),
        )

    return either(accepted, onward, retry), accepted


def _begin_again(search: Search, fall: Tensor) -> Search:
    """A search that fails has met rounding: learn its size, and start again along the gradient."""
    slope = -search.gradient_norm2
    step = torch.where(search.curvature > 0, 1 / search.curvature, (-slope).rsqrt())
    return search._replace(
        direction=tuple(-g for g in search.gradient),
        slope=slope,
        bracket=_open_bracket(step, slope),
        noise=torch.maximum(search.noise, 4 * fall.abs().nan_to_num(0, 0)),
        failures=search.failures + 1,
    )
