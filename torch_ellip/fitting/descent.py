"""Batched conjugate gradient and Adam on the autograd likelihood."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._geoopt import ManifoldParameter, RiemannianAdam
from ..linalg.fusion import fused_rows
from ..optim.conjugate_gradient import RULES, Search, Vector, aim, conclude, scaled, trial
from ..solver.loop import Progress, choose, map_tensors
from .objectives import Geometry, Likelihood


def _on_geometry(formula: Callable[..., Any]) -> Callable[..., Any]:
    """What lies between two evaluations of the loss is one kernel, if the geometry has one."""
    quick = fused_rows(formula)
    return lambda geometry, *others: (quick if geometry.has_kernel else formula)(geometry, *others)


def _residual(geometry: Geometry, search: Search) -> Tensor:
    residual = geometry.size(search.point, search.gradient, search.gradient_norm2)
    return residual.masked_fill(search.stalled, torch.nan)


@_on_geometry
def _first_search(
    geometry: Geometry, point: Vector, loss: Tensor, euclidean: Vector, noise: Tensor
) -> tuple[Search, Tensor]:
    space = geometry.space()
    gradient = space.gradient(point, euclidean)
    direction, norm2 = tuple(-part for part in gradient), space.inner(point, gradient)
    size = geometry.size(point, gradient, norm2)
    # In the Fisher metric the curvature is near 1; far away, step no more than a length of 1.
    return aim(space, point, loss, gradient, direction, size.clamp_min(1), noise, norm2), size


@_on_geometry
def _trial(geometry: Geometry, *line: Any) -> tuple[Vector, Vector]:
    return trial(geometry.space(), *line)


@_on_geometry
def _next_search(geometry: Geometry, *tried: Any) -> tuple[Search, Tensor]:
    search, _ = conclude(geometry.space(), *tried)
    return search, _residual(geometry, search)


@_on_geometry
def _gradient_size(geometry: Geometry, point: Vector, euclidean: Vector) -> Tensor:
    space = geometry.space()
    gradient = space.gradient(point, euclidean)
    return geometry.size(point, gradient, space.inner(point, gradient))


class _Descent:
    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, self.geometry = likelihood, likelihood.geometry()

    def select(self, index: Tensor) -> Self:
        return type(self)(self.likelihood.select(index))

    def objective(self, point: Vector) -> tuple[Tensor, Vector]:
        with torch.enable_grad():
            leaves = tuple(part.detach().requires_grad_() for part in point)
            loss = self.likelihood.loss(leaves)
            gradient = torch.autograd.grad(loss.sum(), leaves)
        ranks = self.likelihood.problem.samples.ranks
        return loss.detach(), tuple(ranks.mean(part) for part in gradient)


class ConjugateGradient(_Descent):
    def start(self, tolerance: Tensor) -> Progress:
        point = self.likelihood.origin()
        found = *self.objective(point), self.likelihood.rounding()
        search, residual = _first_search(self.geometry, point, *found)
        return Progress(search.point, residual, tolerance, search)

    def step(self, progress: Progress, count: int) -> Progress:
        last = progress.memory
        point, direction = _trial(self.geometry, last.point, last.direction, last.bracket.step)
        tried = last, point, direction, *self.objective(point), RULES[0]
        search, residual = _next_search(self.geometry, *tried)
        return Progress(search.point, residual, progress.tolerance, search)


class _Moments(NamedTuple):
    loss: Tensor
    euclidean: Vector
    gain: Tensor
    first: Vector
    second: Vector


class Adam(_Descent):
    """geoopt's RiemannianAdam, set to converge and not to hover.

    With eps as large as lr, steps are bounded far from the solution and proportional to the
    gradient near it. A problem whose loss rises has its gradient scaled down, which gives each
    its own learning rate.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__(likelihood)
        parts = zip(likelihood.origin(), self.geometry.space().manifolds)
        self.params = [ManifoldParameter(part.clone(), manifold) for part, manifold in parts]
        self.optimizer = RiemannianAdam(self.params, lr=0.5, betas=(0.5, 0.9), eps=0.5)

    def start(self, tolerance: Tensor) -> Progress:
        point = self.likelihood.origin()
        loss, euclidean = self.objective(point)
        zeros = map_tensors(torch.zeros_like, point)
        moments = _Moments(loss, euclidean, torch.ones_like(loss), zeros, zeros)
        return self._report(point, moments, tolerance)

    def step(self, progress: Progress, count: int) -> Progress:
        last = progress.memory
        gradient = scaled(last.gain, last.euclidean)
        for param, *values in zip(self.params, progress.answer, gradient, last.first, last.second):
            param.copy_(values[0])
            param.grad = values[1].resolve_conj().nan_to_num(0, 0, 0)
            self.optimizer.state[param].update(
                step=count - 1, exp_avg=values[2].clone(), exp_avg_sq=values[3].clone()
            )
        self.optimizer.step()
        point = tuple(param.detach().clone() for param in self.params)
        first, second = (
            tuple(self.optimizer.state[param][key] for param in self.params)
            for key in ("exp_avg", "exp_avg_sq")
        )
        loss, euclidean = self.objective(point)
        moved = _Moments(loss, euclidean, last.gain * 1.05, first, second)
        zeros = map_tensors(torch.zeros_like, point)
        undone = last._replace(gain=last.gain / 2, first=zeros, second=zeros)
        noise = self.likelihood.rounding() + 1e-14 * loss.abs()
        better = loss.isfinite() & (loss <= last.loss + noise)
        point, memory = choose(better, (point, moved), (progress.answer, undone))
        return self._report(point, memory, progress.tolerance)

    def _report(self, point: Vector, memory: _Moments, tolerance: Any) -> Progress:
        return Progress(
            point, _gradient_size(self.geometry, point, memory.euclidean), tolerance, memory
        )
