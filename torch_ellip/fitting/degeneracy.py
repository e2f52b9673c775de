"""The one measure by which a problem degenerates, and the floor that rounding sets.

Too many samples in a subspace shrink the scatter across it without end, and too many at one point
shrink it in every direction. Either way the estimate gets ever thinner than it was at the start.
"""

import torch
from torch import Tensor

from ..linalg.basics import real_entries
from ..linalg.defects import condition
from ..linalg.factor import invert_lower
from .problem import Problem
from .samples import Frame

# A problem that is unsolved after a fair try, and has shrunk this much, degenerates.
DEGENERATE = 1e8
# No try can save one that has shrunk this much. A start that held an outlier of 1e36 needs 1e72.
HOPELESS = 1e100


def shrunk_by(frame: Frame, start: Tensor) -> Tensor:
    """tr(Σ⁻¹Σ₀)/p, for the whitener ``start`` of Σ₀. It is affine invariant."""
    return real_entries(frame.whitener.bmm(invert_lower(start))).square().sum(-1) / start.shape[-1]


def rounding_floor(problem: Problem, frame: Frame) -> Tensor:
    """The residual below which rounding in the data hides the solution."""
    samples = problem.samples
    amplified = condition(invert_lower(frame.whitener), frame.whitener)
    # A structure, or the filling of gaps, works on the scatter itself.
    if problem.structure.is_dense and samples.is_complete:
        amplified = samples.amplification(amplified)
    amplified = amplified + problem.structure.amplification(frame)
    return (4 * torch.finfo(torch.float64).eps * (amplified + samples.p)).nan_to_num(0, 0)
