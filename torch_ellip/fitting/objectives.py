"""Likelihoods on manifolds, in coordinates where the start is the identity.

Those coordinates have no units, and the metrics are Fisher's, so the curvature is near 1.
"""

import copy
import functools
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..families.base import SMALLEST_FORM
from ..linalg.basics import (
    congruence,
    factor_logdet,
    frobenius_inner,
    identity_like,
    product,
    real_view,
)
from ..linalg.factor import whitener
from ..linalg.fusion import fused
from ..manifolds import ComplexEuclidean
from ..manifolds.fisher import FisherCone, FisherProduct
from ..manifolds.wishart import relative_fisher_weights
from ..optim.conjugate_gradient import Space, Vector
from ..solver.loop import take
from .equations import determinant_step, rough_scale_step, scale_step
from .problem import Estimate, Problem
from .samples import Frame
from .samples.vectors import in_data_units

_MAX_SCALE_STEPS = 60


class ConeGeometry(NamedTuple):
    """Of a scatter under Fisher's two weights and, if it is free, a location."""

    weights: tuple[Tensor, Tensor]
    locates: bool
    has_kernel: bool = True

    def space(self) -> Space:
        manifolds: list[Any] = [FisherCone(self.weights), *[ComplexEuclidean(2)] * self.locates]
        return Space(manifolds, (1.0,) * len(manifolds), self.weights[0].ndim)

    def size(self, point: Vector, gradient: Vector, norm2: Tensor) -> Tensor:
        """The relative error that a natural gradient implies."""
        parts = [congruence(whitener(point[0]), gradient[0]), *gradient[1:]]
        return functools.reduce(torch.add, (frobenius_inner(x, x) for x in parts)).sqrt()


class ProductGeometry(NamedTuple):
    """Of location, textures and shape, packed in one vector."""

    p: int
    share: Tensor
    has_kernel: bool = False

    def space(self) -> Space:
        return Space([FisherProduct(self.p, self.share)], (1.0,), 1)

    def size(self, point: Vector, gradient: Vector, norm2: Tensor) -> Tensor:
        return norm2.sqrt()


Geometry = ConeGeometry | ProductGeometry


@fused(2, 2)
def _composed(point: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """The whitener of a point in the coordinates that ``base`` whitens, and its log det there."""
    inverse = whitener(point)
    return product(inverse, base), -factor_logdet(inverse)


class Likelihood:
    # Attributes with one row per problem.
    _batched: tuple[str, ...] = ("base", "floor")

    def __init__(self, problem: Problem, base: Frame, floor: Tensor) -> None:
        self.problem, self.base, self.floor = problem, base, floor

    def select(self, index: Tensor) -> Self:
        other = copy.copy(self)
        other.problem = self.problem.select(index)
        vars(other).update({name: take(vars(self)[name], index) for name in self._batched})
        return other

    def geometry(self) -> Geometry:
        raise NotImplementedError

    def origin(self) -> Vector:
        raise NotImplementedError

    def frame(self, point: Vector) -> Frame:
        raise NotImplementedError

    def loss(self, point: Vector) -> Tensor:
        raise NotImplementedError

    def rounding(self) -> Tensor:
        """The noise in the loss."""
        return self.floor

    def tolerance(self, tol: float) -> Tensor:
        return self.floor.clamp_min(tol)

    def _identity(self) -> Tensor:
        return identity_like(self.base.whitener).expand_as(self.base.whitener).clone()

    def _frame(self, scatter: Tensor, shift: Tensor | None) -> tuple[Frame, Tensor]:
        """A point's frame, and its log det."""
        inverse, logdet = _composed(scatter, self.base.whitener)
        origin, offset = self.base[1:3]
        if shift is not None and offset is not None:
            offset = offset + in_data_units(self.base.whitener, shift)
        return Frame(inverse, origin, offset), logdet

    def _forms(self, frame: Frame) -> Tensor:
        return self.problem.view(frame).forms

    def estimate(self, point: Vector) -> Estimate:
        frame = self.frame(point)
        return Estimate(frame, self._forms(frame))


class EllipticalLikelihood(Likelihood):
    """log det Σ − mean(log h(q)) / (cn/2), for matrices and for vectors."""

    _batched = (*Likelihood._batched, "weights", "reach")

    def __init__(self, problem: Problem, base: Frame, floor: Tensor) -> None:
        super().__init__(problem, base, floor)
        d = problem.d
        # One retraction cannot shrink a matrix below half, so start at the data's scale.
        forms = self._forms(base).clamp_min(SMALLEST_FORM)
        log_stretch = rough_scale_step(problem, forms)
        going = torch.ones_like(log_stretch, dtype=torch.bool)
        for _ in range(_MAX_SCALE_STEPS if problem.family.closed_form else 0):
            step, _ = scale_step(problem, forms * log_stretch.exp())
            log_stretch = log_stretch + step * going
            # A short step leaves an error of about its cube.
            if not (going := going & (step.abs() > 1e-2)).any():
                break
        self.base = base._replace(whitener=base.whitener * (log_stretch / 2).exp().unsqueeze(-1))
        shape, scale = relative_fisher_weights(problem.density, d)
        self.weights = tuple(w.reshape(-1).expand(len(forms)) for w in (shape, scale))
        self.reach = None
        if problem.free_location:
            q = forms * log_stretch.exp()
            information = problem.samples.mean(problem.family.weight(q, d).square() * q) / d
            self.reach = (2 * information).rsqrt().unsqueeze(-1)

    def geometry(self) -> Geometry:
        return ConeGeometry((self.weights[0], self.weights[1]), self.reach is not None)

    def origin(self) -> Vector:
        if self.base.origin is None:
            return (self._identity(),)
        return self._identity(), torch.zeros_like(self.base.origin)

    def _unpack(self, point: Vector) -> tuple[Frame, Tensor]:
        return self._frame(point[0], None if self.reach is None else point[1] * self.reach)

    def frame(self, point: Vector) -> Frame:
        return self._unpack(point)[0]

    def loss(self, point: Vector) -> Tensor:
        problem, d, (frame, logdet) = self.problem, self.problem.d, self._unpack(point)
        q = self._forms(frame).clamp_min(SMALLEST_FORM)
        fit = problem.samples.mean(problem.density.log_h(q, d)) * (2 * problem.samples.p / d)
        return logdet - fit.squeeze(-1)

    def rounding(self) -> Tensor:
        return self.floor * self.weights[0].clamp_min(1)

    def tolerance(self, tol: float) -> Tensor:
        # A stiff family's metric overstates the curvature of directions that few samples reach.
        return torch.maximum(self.floor, tol / self.weights[0].clamp_min(1))


class CompoundLikelihood(Likelihood):
    """mean(p·log τ + (t + ε)/τ) over location, textures and shape together."""

    _batched = (*Likelihood._batched, "textures", "unit")

    def __init__(self, problem: Problem, base: Frame, floor: Tensor) -> None:
        stretch = (determinant_step(base.whitener) / 2).exp().unsqueeze(-1)
        super().__init__(problem, base._replace(whitener=base.whitener * stretch), floor)
        textures = self._misfit(self.base) / problem.samples.p
        self.unit = problem.samples.mean(textures.log()).exp()
        self.textures = textures / self.unit

    def _misfit(self, frame: Frame) -> Tensor:
        floor = self.problem.family.parameters()["floor"]
        return (self._forms(frame) + floor) / self.problem.samples.c

    def geometry(self) -> Geometry:
        return ProductGeometry(self.problem.samples.p, self.problem.samples.shares().detach())

    def origin(self) -> Vector:
        shape = self._identity()
        return (torch.cat([torch.zeros_like(shape[:, 0]), self.textures, shape.flatten(1)], -1),)

    def _unpack(self, point: Vector) -> tuple[Frame, Tensor]:
        p = self.problem.samples.p
        location, textures, scatter = point[0].split([p, self.textures.shape[-1], p * p], -1)
        shift = (real_view(location) * self.unit.sqrt()).unsqueeze(-1)
        return self._frame(scatter.unflatten(-1, (p, p)), shift)[0], textures.real

    def frame(self, point: Vector) -> Frame:
        return self._unpack(point)[0]

    def loss(self, point: Vector) -> Tensor:
        frame, textures = self._unpack(point)
        terms = self.problem.samples.p * textures.log() + self._misfit(frame) / self.unit / textures
        return self.problem.samples.mean(terms).squeeze(-1)
