"""One chunk of problems from start to outputs, with failed problems set aside along the way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..families import Tyler
from ..linalg.basics import field_view, hermitian, real_product
from ..linalg.factor import invert_lower
from ..solver.failures import Status, sample_verdict, status_of, verdict
from ..solver.loop import Outcome, take
from .gradients import differentiable
from .matrix_samples import MatrixSamples
from .methods import gaussian_outcome, has_closed_form, solve
from .problem import SMALLEST_FORM, SUSPECT, Estimate, Problem, Settings
from .samples import Frame
from .start import singular, start
from .unknowns import LOG_N_RANGE, completed, has_unknowns, solve_with_unknowns
from .vector_samples import VectorSamples

# Tensors with one row per problem. "verdict" is always there; the rest is absent if all failed.
Outputs = dict[str, Tensor]


class Guess(NamedTuple):
    """Where the caller would start. Either part may be absent."""

    whitener: Tensor | None = None
    origin: Tensor | None = None


def blank(like: Tensor, size: int) -> Tensor:
    fill = torch.nan if like.is_floating_point() or like.is_complex() else 0
    return like.new_full((size, *like.shape[1:]), fill)


def for_survivors(
    verdicts: Tensor | None, run: Callable[..., Outputs], problem: Problem, *rows: Any
) -> Outputs:
    """Call ``run(problem, *rows)`` on the problems that have an answer so far, even a rough one."""
    if verdicts is None or not verdicts.any():
        return run(problem, *rows)
    (index,) = (status_of(verdicts) <= Status.NOT_CONVERGED).nonzero(as_tuple=True)
    if not len(index):
        return {"verdict": verdicts}
    outputs = run(problem.select(index), *take(rows, index))
    outputs = {key: blank(x, len(verdicts)).index_copy(0, index, x) for key, x in outputs.items()}
    return outputs | {"verdict": torch.maximum(outputs["verdict"], verdicts)}


def estimate(problem: Problem, guess: Guess, settings: Settings, tracked: bool) -> Outputs:
    """Fit sound samples. ``tracked`` says whether anything in the problem requires gradients."""
    verdicts = None
    samples = problem.samples
    if problem.n is None and isinstance(samples, MatrixSamples):
        with torch.no_grad():
            logdets = samples.log_determinants()
        low_rank = ~logdets.isfinite()
        verdicts = sample_verdict(low_rank * Status.LOW_RANK, samples.ranks)
        problem = problem._replace(mean_logdet=samples.mean(logdets).detach())
    with torch.no_grad():
        frame, found = start(problem, settings.method != "auto" and guess.whitener is None)
    if found is not None:
        # A singular sum explains why each matrix is singular, so it is reported first.
        verdicts = found if verdicts is None else torch.where(found > 0, found, verdicts)
    if not has_closed_form(problem, settings) or has_unknowns(problem):
        frame = frame if guess.whitener is None else frame._replace(whitener=guess.whitener)
        if problem.free_location and guess.origin is not None:
            frame = frame._replace(origin=guess.origin)

    def run(problem: Problem, frame: Frame) -> Outputs:
        return _solved(problem, frame, settings, tracked)

    return for_survivors(verdicts, run, problem, frame)


def _solved(problem: Problem, frame: Frame, settings: Settings, tracked: bool) -> Outputs:
    samples, coordinates = problem.samples, None
    with torch.no_grad():
        if has_unknowns(problem):
            outcome, coordinates, variance = solve_with_unknowns(problem, frame, settings)
        elif has_closed_form(problem, settings):
            outcome = gaussian_outcome(problem, frame, settings)
        else:
            outcome = solve(problem, frame, settings)
        answer = outcome.answer
        factor = invert_lower(answer.frame.whitener)
        outputs = _outputs(problem, answer, factor, coordinates)
        verdicts = _judge(problem, outcome, factor, coordinates, settings)
    outputs |= {"verdict": verdicts, "residual": outcome.residual, "iterations": outcome.iterations}
    if settings.lean:
        outputs["whitener"] = answer.frame.whitener
    if coordinates is not None:
        outputs["scale_variance"] = variance
    if outcome.history is not None:
        outputs["history"] = outcome.history
    if not tracked:
        return outputs

    (index,) = (verdicts == 0).nonzero(as_tuple=True)
    if not len(index):
        return outputs
    if len(index) < samples.size:
        problem = problem.select(index)
        answer, coordinates = take((answer, coordinates), index)
    live = _tracked_outputs(problem, answer, coordinates, settings)
    if len(index) < samples.size:
        live = {key: outputs[key].index_copy(0, index, x) for key, x in live.items()}
    return outputs | live


def _tracked_outputs(
    problem: Problem, answer: Estimate, coordinates: Tensor | None, settings: Settings
) -> Outputs:
    samples = problem.samples
    if problem.n is None and isinstance(samples, MatrixSamples):
        problem = problem._replace(mean_logdet=samples.mean(samples.log_determinants()))
    tol = settings.tolerance(samples.result_dtype)
    frame, coordinates = differentiable(problem, answer, coordinates, tol)
    if settings.lean:
        return {"whitener": frame.whitener}
    answer = answer._replace(frame=frame, forms=problem.forms(frame, samples.view(frame)))
    return _outputs(problem, answer, invert_lower(frame.whitener), coordinates)


def _outputs(
    problem: Problem, answer: Estimate, factor: Tensor, coordinates: Tensor | None
) -> Outputs:
    samples, frame, forms = problem.samples, answer.frame, answer.forms
    known = problem if coordinates is None else completed(problem, coordinates)
    weights = known.family.weight(forms.clamp_min(SMALLEST_FORM), known.d)
    if isinstance(problem.family, Tyler):
        absent = forms <= SMALLEST_FORM
        if answer.pinned is not None:
            absent |= answer.pinned & (forms <= samples.least(forms.detach()) * (1 + 1e-9))
        weights = weights.masked_fill(absent, 0)
    if isinstance(samples.share, Tensor):
        weights = weights.masked_fill(samples.share == 0, 0)
    outputs = {"scatter": hermitian(factor @ factor.mH), "weights": weights, "forms": forms}
    if frame.origin is not None and frame.offset is not None:
        outputs["location"] = field_view((frame.origin + frame.offset).squeeze(-1), samples.c == 2)
    elif isinstance(samples, VectorSamples):
        centre = factor.new_zeros(factor.shape[:-1])
        if samples.centre is not None:
            centre = field_view(samples.centre.squeeze(-1), samples.c == 2)
        outputs["location"] = centre
    if coordinates is not None:
        found: dict[str, Any] = known.family.parameters() | {"n": known.n}
        names = problem.family.unknowns() + (("n",) if problem.n is None else ())
        outputs |= {name: found[name].reshape(-1).expand(samples.size) for name in names}
    return outputs


def _judge(
    problem: Problem,
    outcome: Outcome[Estimate],
    factor: Tensor,
    coordinates: Tensor | None,
    settings: Settings,
) -> Tensor:
    samples, answer, converged = problem.samples, outcome.answer, outcome.converged
    limits = torch.finfo(samples.result_dtype)
    variances = real_product(factor, factor).sum(-1)
    least, largest = variances.aminmax(dim=-1)
    in_range = (least > limits.tiny) & (largest < limits.max)
    # A collapse along the axes looks like channels in other units, but no units are so far apart.
    degenerate = singular(problem, factor, answer.frame.whitener) | (largest > 1e100 * least)
    verdicts = torch.zeros_like(converged, dtype=torch.long)
    if not (converged & in_range & ~degenerate).all():
        known = problem if coordinates is None else completed(problem, coordinates)
        degenerate |= ~converged & (
            outcome.residual.isinf() | known.collapsing(answer.forms, SUSPECT)
        )
        verdicts = verdict(~converged, Status.NOT_CONVERGED)
        verdicts = torch.maximum(verdicts, verdict(converged & ~in_range, Status.OUT_OF_RANGE))
        verdicts = torch.maximum(verdicts, verdict(degenerate, Status.DEGENERATE))
    if problem.n is None and coordinates is not None:
        at_bound = (coordinates[:, 1] <= LOG_N_RANGE[0]) | (coordinates[:, 1] >= LOG_N_RANGE[1])
        verdicts = torch.maximum(verdicts, verdict(at_bound, Status.UNBOUNDED))
    if isinstance(samples, MatrixSamples) and not settings.trusted:
        # A negative form exposes an indefinite matrix that the O(p²) checks let through.
        negative = answer.forms < 0
        if samples.ranks.size > 1 or negative.any():
            found = sample_verdict(negative * Status.NOT_POSITIVE, samples.ranks)
            verdicts = torch.maximum(verdicts, found)
    return verdicts
