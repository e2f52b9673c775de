"""The tuned path: an exact scale, and secant-accelerated steps in shape and location."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..linalg.basics import real_entries
from ..linalg.fusion import fused, fused_rows
from ..solver.loop import Progress, secant_length
from .degeneracy import DEGENERATE, HOPELESS, rounding_floor, shrunk_by
from .equations import Balance, balance, determinant_step, rough_scale_step, scale_step
from .problem import Estimate, Problem
from .samples import Frame
from .samples.vectors import shifted

# The safeguard's bounds: the residual's size, and the steps since its last record low.
_NEAR, _PATIENCE = 0.5, 10
# A step is at most this many times the longest before it.
_GROWTH = 10.0
# Beyond this step length the equations are flat to rounding, and fix no estimate.
_FLATTEST = 1e10
# How often the rounding floor and the degeneracy, which cost a step's time, are measured.
_REVIEW = 8
_FAIR_TRY = 400
_PINNING_RESIDUAL = 1e-4


class _Pace(NamedTuple):
    residual: Tensor
    length: Tensor
    # The longest step so far. Its inverse bounds the least curvature, and so the error.
    flatness: Tensor
    lowest: Tensor
    stalls: Tensor


class _Memory(NamedTuple):
    shape: Tensor
    balance: Balance
    pace: _Pace
    # The whitener of the first estimate.
    start: Tensor


@fused_rows
def _paced(residual: Tensor, size: Tensor, fisher: Tensor, last: _Pace | None) -> _Pace:
    """The next step's length: at first Fisher's, and then Barzilai and Borwein's.

    One safeguard holds it. A long step is taken only near a solution, while the residual still
    sets records, and no farther than the scatter stays positive. Otherwise the step is the plain
    one, which always gains unless the weights grow, and then Fisher's is the shorter.
    """
    if last is None:
        wanted, last = fisher, _Pace(residual, size, torch.ones_like(size), size, size * 0)
    else:
        wanted = secant_length(last.residual, last.residual - residual, 1 / last.length)
        wanted = torch.minimum(wanted * last.length, _GROWTH * last.flatness)
    stalls = (last.stalls + 1).masked_fill_(size < last.lowest, 0)
    trusted = (size < _NEAR) & (stalls < _PATIENCE)
    length = torch.where(trusted, torch.minimum(wanted, _NEAR / size), fisher.clamp_max(1))
    flatness, lowest = torch.maximum(last.flatness, length), torch.minimum(last.lowest, size)
    return _Pace(residual, length, flatness, lowest, stalls)


def _rescaled(frame: Frame, log_stretch: Tensor) -> Frame:
    return frame._replace(whitener=frame.whitener * (log_stretch / 2).exp_().unsqueeze(-1))


@fused(2)
def _with_unit_determinant(whitener: Tensor) -> Tensor:
    return _rescaled(Frame(whitener), determinant_step(whitener)).whitener


class FixedPoint(NamedTuple):
    problem: Problem
    tol: float

    def select(self, index: Tensor) -> Self:
        return self._replace(problem=self.problem.select(index))

    def start(self, frame: Frame) -> Progress:
        pinned = None
        if self.problem.free_location and self.problem.family.directional:
            pinned = frame.whitener.new_zeros((len(frame.whitener), 1), dtype=torch.bool)
        return self._evaluate(frame, pinned, self.tol, None)

    def step(self, progress: Progress, count: int) -> Progress:
        estimate, memory, tolerance = progress.answer, progress.memory, progress.tolerance
        frame, change, length = estimate.frame, memory.balance, memory.pace.length[:, None, None]
        if count % _REVIEW == 0:
            limit = HOPELESS if count < _FAIR_TRY else DEGENERATE
            hopeless = (shrunk_by(frame, memory.start) > limit) | (memory.pace.flatness > _FLATTEST)
            tolerance = rounding_floor(self.problem, frame).clamp_min(self.tol)
            tolerance.masked_fill_(hopeless, torch.nan)
        if change.shift is not None:
            frame = shifted(frame, change.shift * length.masked_fill(change.landing[..., None], 1))
        whitener = self.problem.structure.step(frame.whitener, memory.shape, length)
        return self._evaluate(frame._replace(whitener=whitener), estimate.pinned, tolerance, memory)

    def _evaluate(
        self, frame: Frame, pinned: Tensor | None, tolerance: Tensor | float, last: _Memory | None
    ) -> Progress:
        problem, d = self.problem, self.problem.d
        if not problem.family.fixes_scale:
            frame = frame._replace(whitener=_with_unit_determinant(frame.whitener))
        view = problem.view(frame)
        forms, drift, stretch = view.forms, None, None
        slope: Tensor | float = 0.0
        if problem.family.fixes_scale:
            rough = rough_scale_step(problem, forms) if last is None else None
            drift, slope = scale_step(problem, forms if rough is None else forms * rough.exp())
            stretch = drift if rough is None else drift + rough
            forms, frame = forms * stretch.exp(), _rescaled(frame, stretch)

        change = balance(problem, view, forms, pinned)
        shape, latent = problem.structure.residual(change.scatter, frame, problem.rank)
        frame = frame._replace(latent=latent)
        residual = real_entries(shape)
        if change.shift is not None and change.sharpness is not None:
            shift = change.shift * (1 if stretch is None else (stretch / 2).exp().unsqueeze(-1))
            residual = torch.cat([residual, shift.squeeze(-1) * change.sharpness], -1)
            change = change._replace(shift=shift)
        size = vector_norm(residual, dim=-1)
        # The Fisher metric's ratio, which is (d+2)/d for Tyler.
        fisher = ((d + 2) / (d + 2 * slope)).view(-1).expand_as(size)
        pace = _paced(residual, size, fisher, None if last is None else last.pace)
        error = size * pace.flatness
        if drift is not None:
            error = error + drift.abs().squeeze(-1)
        if pinned is not None and change.landing is not None:
            settled = error < max(_PINNING_RESIDUAL, self.tol)
            newly = change.landing & ~pinned & settled.unsqueeze(-1)
            # The sample now leaves the scatter, so this is another equation, and not yet solved.
            error, pinned = error.masked_fill(newly.squeeze(-1), 1), pinned | newly
        start = frame.whitener if last is None else last.start
        memory = _Memory(shape, change, pace, start)
        return Progress(Estimate(frame, forms, pinned), error, tolerance, memory)
