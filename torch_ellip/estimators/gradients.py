"""Gradients of a fit, from its estimating equations at the solution."""

import torch
from torch import Tensor

from ..linalg.basics import add_identity, real_entries, unpack_hermitian
from ..linalg.factor import nudge
from ..solver.implicit import adjoint_of, root_offset
from . import wishart_gradients
from .equations import balance, determinant_step, scale_step
from .fixed_point import rounding_floor
from .problem import SMALLEST_FORM, Estimate, Problem
from .samples import Frame
from .unknowns import Profile, completed, curvature
from .vector_samples import in_data_units


class Linearization:
    """The equations as a function of a small offset from the solution.

    The offset holds the whitened change of the scatter, then of the location, then the change of
    the unknowns' coordinates. Each equation is scaled so that the Jacobian is near −I.
    """

    def __init__(self, problem: Problem, estimate: Estimate, coordinates: Tensor | None) -> None:
        self.problem, self.estimate, self.coordinates = problem, estimate, coordinates
        frame = estimate.frame
        self.sizes = [
            problem.samples.c * problem.samples.p**2,
            0 if frame.origin is None else frame.origin.shape[1],
            0 if coordinates is None else coordinates.shape[1],
        ]
        self.sharpness: Tensor | None = None
        with torch.no_grad():
            known = problem if coordinates is None else completed(problem, coordinates)
            if known.family.fixes_scale:
                self.slope = scale_step(
                    known.family,
                    known.samples.mean,
                    estimate.forms.clamp_min(SMALLEST_FORM),
                    known.d,
                )[1]
            if coordinates is not None:
                profile = Profile.at(problem, frame, problem.samples.view(frame))
                self.inverse = curvature(profile, coordinates).inverse

    def moved(self, offset: Tensor) -> tuple[Frame, Tensor | None]:
        frame = self.estimate.frame
        scatter, location, unknowns = offset.split(self.sizes, -1)
        if frame.offset is not None and self.sharpness is not None:
            shift = in_data_units(frame.whitener, (location / self.sharpness).unsqueeze(-1))
            frame = frame._replace(offset=frame.offset + shift)
        whitener = nudge(frame.whitener, unpack_hermitian(scatter, frame.whitener))
        coordinates = None if self.coordinates is None else self.coordinates + unknowns
        return frame._replace(whitener=whitener), coordinates

    def equations(self, frame: Frame, coordinates: Tensor | None) -> Tensor:
        problem = self.problem if coordinates is None else completed(self.problem, coordinates)
        samples, d = problem.samples, problem.d
        view = samples.view(frame)
        q = problem.forms(frame, view).clamp_min(SMALLEST_FORM)
        change = balance(problem, frame, view, q, d, self.estimate.pinned)
        if problem.family.fixes_scale:
            scale = samples.mean(q * problem.family.weight(q, d)) / (d * self.slope)
        else:
            scale = -determinant_step(frame.whitener)
        parts = [real_entries(add_identity(change.shape, scale.squeeze(-1)))]
        if change.shift is not None and change.sharpness is not None:
            self.sharpness = change.sharpness if self.sharpness is None else self.sharpness
            parts.append(change.shift.squeeze(-1) * self.sharpness)
        if coordinates is not None and self.coordinates is not None:
            free = (
                coordinates if coordinates.requires_grad else coordinates.clone().requires_grad_()
            )
            _, score = Profile.at(self.problem, frame, view).score(free)
            bound = self.inverse.diagonal(0, -2, -1) == 0
            newton = (self.inverse @ score.unsqueeze(-1)).squeeze(-1)
            parts.append(torch.where(bound, self.coordinates - coordinates, newton))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def differentiable(
    problem: Problem, estimate: Estimate, coordinates: Tensor | None, tol: float
) -> tuple[Frame, Tensor | None]:
    """The same solution, now a function of whatever in ``problem`` requires gradients."""
    ranks = problem.samples.ranks
    tolerance: Tensor | float = min(10 * tol, 1e-4)
    # The rounding of a computation in double precision is far below single precision's tolerance.
    if problem.samples.result_dtype == problem.samples.dtype or tol < 1e-7:
        with torch.no_grad():
            tolerance = rounding_floor(problem, estimate.frame).clamp_min(tolerance).unsqueeze(-1)
    if wishart_gradients.applies(problem, coordinates):
        return wishart_gradients.differentiable_center(problem, estimate, tolerance), None
    line = Linearization(problem, estimate, coordinates)
    value = line.equations(estimate.frame, coordinates)
    adjoint = adjoint_of(lambda offset: line.equations(*line.moved(offset)), tolerance, ranks)
    return line.moved(root_offset(value, adjoint, ranks))
