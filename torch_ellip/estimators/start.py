"""Starting points, and the problems that have none."""

import torch
from torch import Tensor

from ..families import Gaussian, Tyler
from ..linalg.basics import shrink
from ..linalg.defects import condition, rank, singular_condition
from ..linalg.factor import cholesky, invert_lower
from ..solver.failures import Status, verdict
from ..solver.loop import put
from .equations import mean_log
from .matrix_samples import MatrixSamples
from .problem import Problem
from .samples import Frame
from .vector_samples import VectorSamples

_MAX_TRIMMING_STEPS = 100


def _inverse(sizes: Tensor) -> Tensor:
    return sizes.reciprocal().masked_fill_(sizes <= 0, 0)


def _located(problem: Problem, weights: Tensor) -> Frame:
    """The weighted mean as a frame, whose whitener is yet to be found."""
    samples = problem.samples
    if not (problem.free_location and isinstance(samples, VectorSamples)):
        return Frame(weights)
    origin = samples.centroid(weights)
    return Frame(weights, origin, torch.zeros_like(origin))


def _moments(problem: Problem, trimmed: bool) -> tuple[Frame, Tensor]:
    """The mean and the scatter. ``trimmed`` divides each sample by its size."""
    samples = problem.samples
    weights = samples.shares()
    frame = _located(problem, weights)
    if trimmed and isinstance(samples, MatrixSamples):
        weights = weights * _inverse(samples.traces())
    elif trimmed and isinstance(samples, VectorSamples):
        last: Tensor | float = 0.0
        for count in range(_MAX_TRIMMING_STEPS if problem.free_location else 0):
            nearness = _inverse(samples.lengths(samples.centred(frame)).sqrt())
            frame = _located(problem, samples.shares() * nearness)
            # Each of Weiszfeld's steps takes back only a factor n of an outlier's pull.
            if not ((level := mean_log(problem, nearness)) > last + 0.1).any() and count:
                break
            last = level
        weights = weights * _inverse(samples.lengths(samples.centred(frame)))
    scatter = samples.sum(weights, frame)
    return frame, scatter if problem.shrinkage is None else shrink(
        scatter, problem.shrinkage.view(-1)
    )


def _factorized(problem: Problem, trimmed: bool) -> tuple[Frame, Tensor, Tensor]:
    frame, scatter = _moments(problem, trimmed)
    factor = cholesky(scatter)
    inverse = invert_lower(factor)
    return frame._replace(whitener=inverse), scatter, singular(problem, factor, inverse)


def singular(problem: Problem, factor: Tensor, inverse: Tensor) -> Tensor:
    limit = singular_condition(problem.samples.result_dtype, problem.samples.p)
    return ~(condition(factor, inverse) < limit)


def start(problem: Problem, careful: bool) -> tuple[Frame, Tensor | None]:
    """A first estimate, exact up to scale for the Gaussian; and verdicts, if any is a failure.

    ``careful`` spends more passes on one that outliers do not distort, as a descent needs.
    """
    samples = problem.samples
    robust = type(problem.family) is not Gaussian
    vectors = isinstance(samples, VectorSamples)
    trimmed = robust and (careful or not vectors)
    frame, scatter, flags = _factorized(problem, trimmed)
    verdicts = _count_verdicts(problem) if vectors else None
    if not flags.any():
        return frame, verdicts
    (index,) = flags.nonzero(as_tuple=True)
    if robust and not trimmed:
        # One huge outlier can make a covariance look singular.
        again = _factorized(problem.select(index), trimmed=True)
        frame, scatter, flags = put((frame, scatter, flags), index, again)
    ranks = rank(scatter[index], samples.result_dtype).clamp_max(samples.p - 1)
    ranks = torch.zeros_like(flags, dtype=torch.long).index_copy_(0, index, ranks)
    found = verdict(flags, Status.SINGULAR, ranks)
    return frame, found if verdicts is None else torch.maximum(found, verdicts)


def _count_verdicts(problem: Problem) -> Tensor | None:
    samples = problem.samples
    needed = samples.p + problem.free_location
    if isinstance(problem.family, Tyler) and samples.p > 1:
        needed += 1
    if not isinstance(samples.share, Tensor) and round(1 / samples.share) >= needed:
        return None
    counts = samples.ranks.sum((samples.shares() > 0).sum(-1))
    flags = counts < needed
    if problem.shrinkage is not None:
        flags &= problem.shrinkage.view(-1) == 0
    return verdict(flags, Status.TOO_FEW, counts)
