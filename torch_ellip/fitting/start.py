"""Starting points, and the problems that have none."""

import torch
from torch import Tensor

from ..linalg.basics import shrink
from ..linalg.defects import condition, rank, singular_condition
from ..linalg.factor import cholesky, invert_lower, unwhiten, whitener
from ..solver.loop import per_problem, put
from .batch import Rows
from .failures import Status, first_cause, is_lost, sample_verdict, verdict
from .methods import has_closed_form
from .problem import Problem
from .samples import Frame
from .settings import Settings


def singular(problem: Problem, factor: Tensor, inverse: Tensor) -> Tensor:
    """Where the result's dtype cannot tell a scatter from a singular one."""
    limit = singular_condition(problem.samples.result_dtype, problem.samples.p)
    return ~(condition(factor, inverse) < limit)


def _from_moments(problem: Problem, trimmed: bool) -> tuple[Frame, Tensor, Tensor]:
    origin, scatter = problem.samples.moments(problem.free_location, trimmed)
    if problem.shrinkage is not None:
        scatter = shrink(scatter, problem.shrinkage.view(-1))
    allowed, latent = problem.structure.start(scatter, problem.rank)
    factor = cholesky(allowed)
    offset = None if origin is None else torch.zeros_like(origin)
    frame = Frame(invert_lower(factor), origin, offset, latent)
    return frame, scatter, singular(problem, factor, frame.whitener)


def _first_frame(problem: Problem, careful: bool) -> tuple[Frame, Tensor | None]:
    """Exact up to scale for the Gaussian. ``careful`` spends more passes to resist outliers."""
    samples, robust = problem.samples, not problem.family.weighs_alike
    sizeless = problem.family.directional and not problem.free_location
    trimmed = robust and (careful or sizeless or not samples.has_location)
    frame, scatter, flags = _from_moments(problem, trimmed)
    (index,) = flags.nonzero(as_tuple=True)
    if not len(index):
        return frame, None
    if robust:
        # One sample can swamp either sum: a huge one, or once trimmed, one with no large channel.
        again = _from_moments(problem.select(index), not trimmed)
        frame, scatter, flags = put((frame, scatter, flags), index, again)
    ranks = rank(scatter[index], samples.result_dtype).clamp_max(samples.p - 1)
    ranks = torch.zeros_like(flags, dtype=torch.long).index_copy_(0, index, ranks)
    return frame, verdict(flags, Status.SINGULAR, ranks)


def _count_verdicts(problem: Problem) -> Tensor | None:
    samples = problem.samples
    spare = problem.free_location + (problem.family.directional and samples.p > 1)
    found = samples.too_few(problem.structure.fewest(samples.p) + spare)
    if found is None:
        return None
    flags, counts = found
    if problem.shrinkage is not None:
        flags = flags & (problem.shrinkage.view(-1) == 0)
    return verdict(flags, Status.TOO_FEW, counts)


def start(
    problem: Problem, rows: Rows, settings: Settings, verdicts: Tensor | None
) -> tuple[Frame, Tensor | None]:
    """A first estimate, which is NaN for the problems that are lost, and the verdicts so far."""
    samples = problem.samples
    frame, found = _first_frame(problem, settings.method != "auto" and rows.whitener is None)
    # Too few samples explain a singular sum, and that explains why each matrix is singular.
    verdicts = first_cause(first_cause(verdicts, _count_verdicts(problem)), found)
    if problem.mean_logdet is not None and not problem.mean_logdet.isfinite().all():
        low_rank = ~samples.log_determinants().isfinite() * Status.LOW_RANK
        verdicts = first_cause(verdicts, sample_verdict(low_rank, samples.ranks))
    if not has_closed_form(problem, settings):
        if rows.whitener is not None and problem.structure.is_dense:
            frame = frame._replace(whitener=rows.whitener)
        elif rows.whitener is not None:
            allowed, latent = problem.structure.start(unwhiten(rows.whitener), problem.rank)
            frame = frame._replace(whitener=whitener(allowed), latent=latent)
        frame = frame if rows.origin is None else frame._replace(origin=rows.origin)
    if verdicts is not None:
        lost = per_problem(is_lost(verdicts), frame.whitener)
        frame = frame._replace(whitener=frame.whitener.masked_fill(lost, torch.nan))
    return frame, verdicts
