"""The tuned path: an exact scale, and secant-accelerated steps in shape and location."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..linalg.basics import identity_like, real_entries
from ..linalg.defects import condition
from ..linalg.factor import invert_lower, whitener
from ..solver.loop import Progress, secant_length
from .equations import (
    Balance,
    balance,
    determinant_step,
    needs_median,
    rough_scale_step,
    scale_step,
)
from .problem import HOPELESS, SMALLEST_FORM, Estimate, Problem
from .samples import Frame
from .vector_samples import shifted

_LONGEST_STEP = 1000.0
_PINNING_RESIDUAL = 1e-4
_RUN = 25


class _Memory(NamedTuple):
    balance: Balance
    residual: Tensor
    length: Tensor


def rounding_floor(problem: Problem, frame: Frame) -> Tensor:
    """The residual below which rounding in the data hides the solution."""
    amplified = problem.samples.amplification(
        condition(invert_lower(frame.whitener), frame.whitener)
    )
    floor = 4 * torch.finfo(torch.float64).eps * (amplified + problem.samples.p)
    return floor.nan_to_num(0, 0)


class FixedPoint:
    """Steps are made in the frame that the estimate whitens, so they are affine invariant."""

    def __init__(self, problem: Problem, tol: float) -> None:
        self.problem, self.tol, self.d = problem, tol, problem.d

    def select(self, index: Tensor) -> Self:
        return type(self)(self.problem.select(index), self.tol)

    def start(self, frame: Frame) -> Progress:
        pinned = None
        if needs_median(self.problem):
            pinned = frame.whitener.new_zeros((len(frame.whitener), 1), dtype=torch.bool)
        return self._evaluate(frame, pinned, self.tol, None)

    def step(self, progress: Progress, count: int) -> Progress:
        estimate, memory, tolerance = progress.answer, progress.memory, progress.tolerance
        frame, change = estimate.frame, memory.balance
        if count >= 8 and count % 4 == 0:
            tolerance = rounding_floor(self.problem, frame).clamp_min(self.tol)
            tolerance.masked_fill_(self.problem.collapsing(estimate.forms, HOPELESS), torch.nan)
        length = memory.length[:, None, None]
        # Secant steps can cycle around the kinks of a median; a run of plain ones cannot.
        if estimate.pinned is not None and count // _RUN % 3 == 2:
            length = torch.ones_like(length)
        if change.shift is not None:
            frame = shifted(frame, change.shift * length.masked_fill(change.landing[..., None], 1))
        target = torch.addcmul(identity_like(change.shape), change.shape, length)
        frame = frame._replace(whitener=whitener(target).bmm(frame.whitener))
        return self._evaluate(frame, estimate.pinned, tolerance, memory)

    def _evaluate(
        self, frame: Frame, pinned: Tensor | None, tolerance: Tensor | float, last: _Memory | None
    ) -> Progress:
        problem, d = self.problem, self.d
        if not problem.family.fixes_scale:
            frame = _rescaled(frame, determinant_step(frame.whitener).div_(2).exp_())
        view = problem.samples.view(frame)
        forms = problem.forms(frame, view)
        slope: Tensor | float = 0.0
        drift = stretch = None
        if problem.family.fixes_scale:
            rough = rough_scale_step(problem, forms, d).exp_() if last is None else None
            forms = forms if rough is None else forms * rough
            drift, slope = scale_step(
                problem.family, problem.samples.mean, forms.clamp_min(SMALLEST_FORM), d
            )
            stretch = drift.exp()
            forms = forms * stretch
            stretch = (stretch if rough is None else stretch * rough).sqrt_()

        change = balance(problem, frame, view, forms.clamp_min(SMALLEST_FORM), d, pinned)
        if stretch is not None:
            frame = _rescaled(frame, stretch)
        residual = real_entries(change.shape)
        if change.shift is not None and change.sharpness is not None:
            shift = change.shift if stretch is None else change.shift * stretch.unsqueeze(-1)
            residual = torch.cat([residual, shift.squeeze(-1) * change.sharpness], -1)
            change = change._replace(shift=shift)
        size = vector_norm(residual, dim=-1)

        if last is None:
            # The Fisher metric's ratio, which is (d+2)/d for Tyler.
            length = ((d + 2) / (d + 2 * slope)).view(-1).expand_as(size)
        else:
            fall = last.residual - residual
            length = secant_length(last.residual, fall, last.length.reciprocal()) * last.length
            # Far away a secant can stall, and unless weights grow the plain step always gains.
            gentle = slope.squeeze(-1) <= 1.0 if isinstance(slope, Tensor) else True
            length.masked_fill_((size > 0.5) & gentle, 1.0)
        # Far from the solution only the plain step is sure to stay positive definite.
        length = torch.minimum(length, (0.5 / size).clamp_(1, _LONGEST_STEP))
        # A long step means a flat problem, whose error exceeds its residual by that much.
        error = size * length.clamp_min(1)
        if drift is not None:
            error = error + drift.abs_().squeeze(-1)
        if pinned is not None and change.landing is not None:
            settled = error < max(_PINNING_RESIDUAL, self.tol)
            newly = change.landing & ~pinned & settled.unsqueeze(-1)
            # The sample now leaves the scatter, so this is not yet the answer.
            error, pinned = error.masked_fill(newly.squeeze(-1), 1), pinned | newly
        memory = _Memory(change, residual, length)
        return Progress(Estimate(frame, forms, pinned), error, tolerance, memory)


def _rescaled(frame: Frame, factor: Tensor) -> Frame:
    return frame._replace(whitener=frame.whitener * factor.unsqueeze(-1))
