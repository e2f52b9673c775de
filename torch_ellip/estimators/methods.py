"""Solve problems whose family is fully known, by the method asked for."""

import torch
from torch import Tensor

from ..families import DensityGenerator, Gaussian
from ..families.weights import Textured
from ..linalg.basics import diagonal
from ..solver.loop import Outcome, choose, iterate, map_tensors, put, take
from .descent import Adam, ConjugateGradient
from .fixed_point import FixedPoint, rounding_floor
from .objectives import CompoundLikelihood, EllipticalLikelihood
from .problem import SUSPECT, Estimate, Problem, Settings
from .samples import Frame

# Fixed-point steps after which a likelihood is handed to a method with a line search.
_PATIENCE = 100
_ROUND = 50
_LARGEST_GROWTH = 1e9


def _descend(problem: Problem, frame: Frame, settings: Settings, budget: int) -> Outcome[Estimate]:
    kind = CompoundLikelihood if isinstance(problem.family, Textured) else EllipticalLikelihood
    floor = rounding_floor(problem, frame)
    likelihood = kind(problem, frame, floor)
    method = Adam(likelihood) if settings.method == "adam" else ConjugateGradient(likelihood)
    tolerance = likelihood.tolerance(settings.tolerance(problem.samples.result_dtype))
    outcome = iterate(method, method.start(tolerance), budget, settings.keep_history)
    return outcome._replace(answer=likelihood.estimate(outcome.answer))


def _descend_further(
    problem: Problem,
    outcome: Outcome[Estimate],
    start: Frame,
    frame: Frame,
    settings: Settings,
    spent: int,
) -> Outcome[Estimate]:
    """Go on with the unsolved problems from ``frame``, in rounds.

    A descent's coordinates suit the point where it began, so each round takes new ones. A problem
    that has degenerated since ``start`` gets an infinite residual.
    """
    length, first = _ROUND, diagonal(start.whitener)
    while spent < settings.budget and not outcome.converged.all():
        # Samples in a subspace shrink one direction without end; samples at one point, all.
        growth = diagonal(outcome.answer.frame.whitener) / first
        lost = growth.amax(-1) > _LARGEST_GROWTH * growth.amin(-1)
        lost = (lost | problem.collapsing(outcome.answer.forms, SUSPECT)) & ~outcome.converged
        outcome = outcome._replace(residual=outcome.residual.masked_fill(lost, torch.inf))
        (index,) = (~(outcome.converged | lost)).nonzero(as_tuple=True)
        if not len(index):
            break
        budget = min(length, settings.budget - spent)
        more = _descend(problem.select(index), take(frame, index), settings, budget)
        more = more._replace(iterations=more.iterations + outcome.iterations[index])
        history = _continued(outcome.history, index, more.history)
        outcome = put(outcome._replace(history=None), index, more)._replace(history=history)
        frame, spent, length = outcome.answer.frame, spent + budget, length + _ROUND
    return outcome


def _continued(history: Tensor | None, index: Tensor, more: Tensor | None) -> Tensor | None:
    if history is None or more is None:
        return None
    tail = history.new_full((len(history), more.shape[-1]), torch.nan).index_copy_(0, index, more)
    return torch.cat([history, tail], -1)


def gaussian_outcome(problem: Problem, frame: Frame, settings: Settings) -> Outcome[Estimate]:
    """The start is the answer. No weight depends on q, so no pass computes it."""
    assert problem.n is not None
    samples = problem.samples
    frame = frame._replace(whitener=frame.whitener * problem.n.sqrt().view(-1, 1, 1))
    residual = problem.n.new_zeros(samples.size)
    forms = problem.d.expand(samples.size, samples.count)
    history = residual.unsqueeze(-1) if settings.keep_history else None
    ones = torch.ones_like(residual, dtype=torch.long)
    return Outcome(Estimate(frame, forms), residual, ones.bool(), ones, history)


def has_closed_form(problem: Problem, settings: Settings) -> bool:
    return type(problem.family) is Gaussian and settings.method == "auto"


def solve(problem: Problem, frame: Frame, settings: Settings) -> Outcome[Estimate]:
    if settings.method != "auto":
        budget = min(_ROUND, settings.budget)
        outcome = _descend(problem, frame, settings, budget)
        return _descend_further(problem, outcome, frame, outcome.answer.frame, settings, budget)
    fixed_point = FixedPoint(problem, settings.tolerance(problem.samples.result_dtype))
    rescuable = isinstance(problem.family, DensityGenerator) and settings.budget > _PATIENCE
    budget = _PATIENCE if rescuable else settings.budget
    # Inference mode makes each small operation cheaper; a user's log h may need autograd.
    with torch.inference_mode(problem.family.closed_form), torch.no_grad():
        outcome = iterate(fixed_point, fixed_point.start(frame), budget, settings.keep_history)
    outcome = map_tensors(torch.clone, outcome)
    if not rescuable or outcome.converged.all():
        return outcome
    # Negative or fast-growing weights (Kotz) can throw the fixed point out of the cone.
    resume = choose(outcome.residual < 0.1, outcome.answer.frame, frame)
    return _descend_further(problem, outcome, frame, resume, settings, budget)
