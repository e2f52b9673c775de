"""Choose a number for each problem from a pilot fit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fitting.batch import Batch
from ..fitting.chunks import merged, problems, where_true
from ..fitting.failures import is_lost
from ..fitting.solution import Solution


def from_pilot(
    batch: Batch, pilot: Solution, choice: Callable[..., Tensor], *columns: Any
) -> Tensor:
    """``choice(problem, *columns)`` a chunk at a time, ``(B, 1)``; NaN where the pilot is lost.

    Lost problems are left out, or their NaN would reach the gradients of shared arguments.
    """
    index = where_true(~is_lost(pilot.verdicts))
    blank = torch.full((batch.size, 1), torch.nan, dtype=torch.float64, device=batch.home)
    parts = [choice(problem, *own) for problem, own in problems(batch, index, columns)]
    return merged(blank, index, parts, batch.home)
