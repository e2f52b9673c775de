"""Judge the samples before a fit, and the estimate after it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import EllipError, InputError, subscript
from ..linalg.basics import might_be_any, real_product
from ..solver.loop import Outcome
from .arguments import is_chosen
from .batch import Batch, Rows
from .failures import Status, failure, first_cause, sample_verdict, status_of, verdict
from .problem import Problem
from .samples import Samples
from .solution import Solution
from .start import singular
from .unknowns import n_is_unbounded


def check(samples: Samples, rows: Rows, trusted: bool) -> Tensor | None:
    """Verdicts, or None if no problem has a fault."""
    verdicts, faults = None, samples.defects(trusted)
    if faults is None and samples.ranks.size > 1:
        faults = torch.zeros(samples.size, 0, dtype=torch.uint8, device=samples.device)
    if faults is not None:
        verdicts = sample_verdict(faults, samples.ranks)
    if isinstance(samples.share, Tensor):
        weightless = samples.ranks.sum(samples.share.sum(-1)) == 0
        verdicts = first_cause(verdicts, verdict(weightless, Status.NO_WEIGHT))
    return first_cause(rows.verdicts, verdicts)


def judge(
    problem: Problem, outcome: Outcome[Any], factor: Tensor, earlier: Tensor | None, trusted: bool
) -> Tensor:
    samples, answer, converged = problem.samples, outcome.answer, outcome.converged
    limits = torch.finfo(samples.result_dtype)
    variances = real_product(factor, factor).sum(-1)
    least, largest = variances.aminmax(dim=-1)
    if samples.units is not None:
        low, high = (variances * samples.units.square()).aminmax(dim=-1)
        least, largest = least.minimum(low), largest.maximum(high)
    degenerate = singular(problem, factor, answer.frame.whitener) | answer.degenerate
    found = [
        verdict(~converged, Status.NOT_CONVERGED),
        verdict(converged & ~((least > limits.tiny) & (largest < limits.max)), Status.OUT_OF_RANGE),
        verdict(degenerate, Status.DEGENERATE),
    ]
    if problem.n is None and answer.coordinates is not None:
        found.append(verdict(n_is_unbounded(answer.coordinates[:, 1]), Status.UNBOUNDED))
    # An ill-conditioned centre can expose a matrix whose indefiniteness passed for rounding.
    negative = answer.forms < 0
    if not trusted and (samples.ranks.size > 1 or might_be_any(negative)):
        found.append(sample_verdict(negative.to(torch.uint8) * Status.NOT_POSITIVE, samples.ranks))
    return first_cause(earlier, torch.stack(found).amax(0))


def _scarce_column(batch: Batch, number: int, place: tuple[int, ...], status: int) -> str | None:
    """A column with too few entries to be regressed on the others is why a fit with gaps fails."""
    if batch.request.kind.is_complete or batch.ranks.size > 1:
        return None
    data, weights = torch.as_tensor(batch.data), batch.rows.sample_weight
    assert weights is not None
    rows = data.expand(*batch.shape, *data.shape[-2:])[place][weights[number] > 0]
    count, column = map(int, rows.isnan().logical_not().sum(0).min(0))
    if count > batch.p + 1 or 2 * count >= len(rows) or (count and status > Status.TOO_FEW):
        return None
    return (
        f"Column {column} of {subscript(batch.request.name, place)} is known in only {count} of "
        f"{len(rows)} rows, too few to relate it to the others. Drop that column."
    )


def first_failure(batch: Batch, chunk: Solution, done: int, index: Tensor | None) -> EllipError:
    """The error for a chunk that comes after ``done`` of the problems at ``index``, or of all."""
    row, request = int(chunk.verdicts.nonzero()[0]), batch.request
    number = done + row if index is None else int(index[done + row])
    place = np.unravel_index(number, batch.shape) if batch.shape else ()
    status = int(status_of(chunk.verdicts[row]))
    if message := _scarce_column(batch, number, tuple(map(int, place)), status):
        return InputError(message)
    return failure(
        int(chunk.verdicts[row]),
        request.name,
        tuple(map(int, np.add(place, request.first_index))),
        batch.p,
        batch.ranks,
        # Advice to shrink is no use to one who has.
        batch.settings.arguments - ({"shrinkage"} if is_chosen(request.shrinkage) else set()),
        residual=chunk.residual[row].item(),
        iterations=chunk.iterations[row].item(),
    )
