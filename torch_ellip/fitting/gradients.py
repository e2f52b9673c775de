"""Gradients of a fit, from its estimating equations at the solution."""

from typing import Any

import torch
from torch import Tensor

from ..families.base import SMALLEST_FORM
from ..linalg.basics import add_identity, real_entries
from ..linalg.factor import invert_lower
from ..solver.implicit import adjoint_of, root_offset
from ..solver.loop import map_tensors
from . import compiled_gradients
from .batch import Batch
from .chunks import merged, problems, where_true
from .degeneracy import rounding_floor
from .equations import balance, determinant_step, scale_balance, scale_step
from .problem import Estimate, Problem
from .samples import Frame
from .samples.vectors import in_data_units
from .solution import Solution, Values, values_at
from .unknowns import Profile, completed, curvature


class _Linearization:
    """The equations as a function of a small offset from the solution.

    The offset holds the whitened change of the scatter, then of the location, then the change of
    the unknowns' coordinates. Each equation is scaled so that the Jacobian is near −I.
    """

    def __init__(self, problem: Problem, root: Estimate) -> None:
        self.problem, self.root = problem, root
        frame, coordinates = root.frame, root.coordinates
        parts = real_entries(frame.whitener), frame.origin, coordinates
        self.sizes = [0 if x is None else x.shape[1] for x in parts]
        with torch.no_grad():
            known = problem if coordinates is None else completed(problem, coordinates)
            self.slope = scale_step(known, root.forms)[1] if known.family.fixes_scale else None
            self.inverse = None
            if coordinates is not None:
                self.inverse = curvature(Profile.at(problem, frame), coordinates).inverse
        self.value, self.sharpness = self._equations(root, None)

    def moved(self, offset: Tensor) -> Estimate:
        frame, coordinates = self.root.frame, self.root.coordinates
        scatter, location, unknowns = offset.split(self.sizes, -1)
        if frame.offset is not None and self.sharpness is not None:
            shift = in_data_units(frame.whitener, (location / self.sharpness).unsqueeze(-1))
            frame = frame._replace(offset=frame.offset + shift)
        frame = frame._replace(whitener=self.problem.structure.nudge(frame.whitener, scatter))
        coordinates = None if coordinates is None else coordinates + unknowns
        return self.root._replace(frame=frame, coordinates=coordinates)

    def __call__(self, offset: Tensor) -> Tensor:
        return self._equations(self.moved(offset), self.sharpness)[0]

    def _equations(self, point: Estimate, sharpness: Tensor | None) -> tuple[Tensor, Tensor | None]:
        frame, coordinates = point.frame, point.coordinates
        problem = self.problem if coordinates is None else completed(self.problem, coordinates)
        view = problem.view(frame)
        change = balance(problem, view, view.forms, point.pinned)
        if self.slope is None:
            scale = -determinant_step(frame.whitener)
        else:
            scale = scale_balance(problem, view.forms.clamp_min(SMALLEST_FORM)) / self.slope
        shape, _ = problem.structure.residual(change.scatter, frame, problem.rank)
        parts = [real_entries(add_identity(shape, scale.squeeze(-1)))]
        sharpness = change.sharpness if sharpness is None else sharpness
        if change.shift is not None and sharpness is not None:
            parts.append(change.shift.squeeze(-1) * sharpness)
        if coordinates is not None and self.inverse is not None:
            _, score = Profile.at(self.problem, frame).score(coordinates.clone().requires_grad_())
            bound = self.inverse.diagonal(0, -2, -1) == 0
            newton = (self.inverse @ score.unsqueeze(-1)).squeeze(-1)
            parts.append(torch.where(bound, coordinates.detach() - coordinates, newton))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0], sharpness


def _tracked_values(batch: Batch, problem: Problem, root: Estimate, tolerance: float) -> Any:
    """The ``Values``, or a lean batch's whitener, as functions of what requires gradients."""
    with torch.no_grad():
        reachable = rounding_floor(problem, root.frame).clamp_min(tolerance).unsqueeze(-1)
    line, ranks = _Linearization(problem, root), batch.ranks
    answer = line.moved(root_offset(line.value, adjoint_of(line, reachable, ranks), ranks))
    if batch.settings.lean:
        return answer.frame.whitener
    answer = answer._replace(forms=problem.view(answer.frame).forms)
    return values_at(batch, problem, answer, invert_lower(answer.frame.whitener))


def differentiate(batch: Batch, solution: Solution) -> Values:
    """The values with their gradients, which are 0 for a problem that failed."""
    values, state, solved = solution.values, solution.state, solution.verdicts == 0
    assert state is not None and values.whitener is not None and values.forms is not None
    tolerance = min(10 * batch.settings.tolerance(batch.dtype), 1e-4)
    frame = Frame(values.whitener, state.origin, state.offset, state.latent)
    roots = Estimate(frame, values.forms, state.pinned, coordinates=state.coordinates)
    if not solved.any():
        inputs: Any = (batch.data, *batch.rows, *batch.rows.parameters)
        zero = sum(x.flatten()[:0].sum().real for x in inputs if getattr(x, "requires_grad", False))
        return map_tensors(lambda x: x + zero, values)
    live: Any = values.whitener if batch.settings.lean else values
    if compiled_gradients.applies(batch) and (quick := solved & state.by_kernel).any():
        index, solved = where_true(quick), solved ^ quick
        found = compiled_gradients.tracked_values(batch, index, solution, tolerance)
        live = merged(live, index, [found], batch.home)
    if solved.any():
        index = where_true(solved)
        parts = [_tracked_values(batch, *own, tolerance) for own in problems(batch, index, roots)]
        live = merged(live, index, parts, batch.home)
    return values._replace(whitener=live) if batch.settings.lean else live
