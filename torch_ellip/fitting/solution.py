"""What the engine returns, with a row for each problem."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..families import Family
from ..families.base import SMALLEST_FORM
from ..linalg.basics import hermitian, might_be_any
from ..solver.loop import Outcome, map_tensors, per_problem
from .batch import Batch
from .equations import AS_NEAR
from .failures import is_lost
from .problem import Estimate, Problem
from .unknowns import completed


class Values(NamedTuple):
    """The differentiable part. A problem that failed has NaN, or its last iterate."""

    scatter: Tensor
    weights: Tensor
    location: Tensor | None
    # Those of n and of the family's parameters that were estimated, in double precision.
    unknowns: tuple[Tensor, ...]
    # These two only if the batch ``keeps_state``.
    whitener: Tensor | None = None
    forms: Tensor | None = None


class State(NamedTuple):
    """What a gradient needs beside the whitener and the forms. See ``Estimate``."""

    by_kernel: Tensor
    origin: Tensor | None
    offset: Tensor | None
    pinned: Tensor | None
    coordinates: Tensor | None
    # Only from a kernel: the statistics that the unknowns were estimated from.
    plain_forms: Tensor | None = None
    mean_logdet: Tensor | None = None
    latent: Tensor | None = None


class Solution(NamedTuple):
    values: Values
    verdicts: Tensor
    iterations: Tensor
    residual: Tensor
    scale_variance: Tensor | None
    history: Tensor | None
    state: State | None


def unknown_names(batch: Batch) -> tuple[str, ...]:
    return ("n",) * (batch.rows.n is None) + batch.family.unknowns()


def unknown_values(batch: Batch, known: Problem) -> tuple[Tensor, ...]:
    found: dict[str, Any] = known.family.parameters() | {"n": known.n}
    return tuple(found[x].reshape(-1).expand(known.samples.size) for x in unknown_names(batch))


def output_weights(family: Family, forms: Tensor, d: Any, absent: Tensor | None) -> Tensor:
    weights = family.weight(forms.clamp_min(SMALLEST_FORM), d)
    return weights if absent is None else weights.masked_fill(absent, 0)


def values_at(batch: Batch, problem: Problem, answer: Estimate, factor: Tensor) -> Values:
    samples, frame, forms = problem.samples, answer.frame, answer.forms
    known = problem if answer.coordinates is None else completed(problem, answer.coordinates)
    absent = samples.share == 0 if isinstance(samples.share, Tensor) else None
    if answer.pinned is not None:
        landed = answer.pinned & (forms <= samples.least(forms.detach()) * AS_NEAR)
        absent = landed | (forms <= SMALLEST_FORM) | (False if absent is None else absent)
    weights = output_weights(known.family, forms, known.d, absent)
    location = samples.location(frame)
    unknowns = unknown_values(batch, known)
    scatter = hermitian(factor @ factor.mH).to(batch.dtype)
    if batch.keeps_state:
        return Values(scatter, weights, location, unknowns, frame.whitener, forms)
    location = None if location is None else location.to(batch.dtype)
    return Values(scatter, weights.to(batch.dtype.to_real()), location, unknowns)


def record(batch: Batch, values: Values, outcome: Outcome[Estimate], verdicts: Tensor) -> Solution:
    answer, state = outcome.answer, None
    if batch.keeps_state:
        by_kernel = torch.zeros_like(outcome.converged)
        _, origin, offset, latent = answer.frame
        state = State(by_kernel, origin, offset, answer.pinned, answer.coordinates, latent=latent)
    variance = answer.scale_variance
    if might_be_any(lost := is_lost(verdicts)):
        values, variance = map_tensors(
            lambda x: x.masked_fill(per_problem(lost, x), torch.nan), (values, variance)
        )
    report = verdicts, outcome.iterations, outcome.residual, variance, outcome.history
    return Solution(values, *report, state)
