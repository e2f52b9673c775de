"""Solve problems whose family is fully known, by the method asked for."""

import torch
from torch import Tensor

from ..linalg.basics import can_branch
from ..solver.loop import Outcome, choose, iterate, map_tensors, put, take
from .degeneracy import DEGENERATE, rounding_floor, shrunk_by
from .descent import Adam, ConjugateGradient
from .fixed_point import FixedPoint
from .objectives import CompoundLikelihood, EllipticalLikelihood
from .problem import Estimate, Problem
from .samples import Frame
from .settings import Settings

# Fixed-point steps after which a likelihood is handed to a method with a line search.
_PATIENCE = 100
# The steps of a descent's first round, and of a fair try by any method.
_ROUND = 50


def has_closed_form(problem: Problem, settings: Settings) -> bool:
    is_plain = (
        problem.structure.is_dense and problem.samples.is_complete and not problem.has_unknowns
    )
    return problem.family.weighs_alike and settings.method == "auto" and is_plain


def closed_form(problem: Problem, frame: Frame, settings: Settings) -> Outcome[Estimate]:
    """The start is the answer. No weight depends on q, so no pass computes it."""
    assert problem.n is not None
    samples = problem.samples
    frame = frame._replace(whitener=frame.whitener * problem.n.sqrt().view(-1, 1, 1))
    residual = 0 * frame.whitener[:, 0, 0].real
    forms = problem.d.expand(samples.size, samples.count)
    history = residual.unsqueeze(-1) if settings.keep_history else None
    ones = torch.ones_like(residual, dtype=torch.long)
    return Outcome(Estimate(frame, forms), residual, ones.bool(), ones, history)


def _fixed_point(
    problem: Problem, frame: Frame, settings: Settings, budget: int
) -> tuple[Outcome[Estimate], Tensor]:
    """The outcome, and the whitener of the first estimate at the data's scale."""
    method = FixedPoint(problem, settings.tolerance(problem.samples.result_dtype))
    # Inference mode makes each small operation cheaper; a user's log h may need autograd.
    with torch.inference_mode(problem.family.closed_form), torch.no_grad():
        first = method.start(frame)
        # A start is seldom the answer, and a GPU would have to be waited for.
        look = 1 if can_branch(first.residual) else 2
        outcome = iterate(method, first, budget, settings.keep_history, look)
    return map_tensors(torch.clone, outcome), first.memory.start


def _descend(
    problem: Problem, frame: Frame, settings: Settings, budget: int
) -> tuple[Outcome[Estimate], Tensor]:
    kind = EllipticalLikelihood if problem.family.fixes_scale else CompoundLikelihood
    likelihood = kind(problem, frame, rounding_floor(problem, frame))
    method = Adam(likelihood) if settings.method == "adam" else ConjugateGradient(likelihood)
    tolerance = likelihood.tolerance(settings.tolerance(problem.samples.result_dtype))
    outcome = iterate(method, method.start(tolerance), budget, settings.keep_history)
    outcome = outcome._replace(answer=likelihood.estimate(outcome.answer))
    return outcome, likelihood.base.whitener


def _continued(history: Tensor | None, index: Tensor, more: Tensor | None) -> Tensor | None:
    if history is None or more is None:
        return None
    tail = history.new_full((len(history), more.shape[-1]), torch.nan).index_copy_(0, index, more)
    return torch.cat([history, tail], -1)


def solve(problem: Problem, frame: Frame, settings: Settings) -> Outcome[Estimate]:
    """Problems whose frame is NaN are left unsolved, at once.

    What the first method leaves goes on by descent, in rounds: a descent's coordinates suit the
    point where it began, so each round takes new ones.
    """
    if settings.method == "auto":
        descends = problem.family.has_loss and problem.family.fixes_scale
        descends &= problem.structure.is_dense and problem.samples.is_complete
        spent = min(_PATIENCE, settings.budget) if descends else settings.budget
        outcome, start = _fixed_point(problem, frame, settings, spent)
        # Negative or fast-growing weights (Kotz) can throw the fixed point out of the cone.
        frame = choose(outcome.residual < 0.1, outcome.answer.frame, frame)
    else:
        spent = min(_ROUND, settings.budget)
        outcome, start = _descend(problem, frame, settings, spent)
        frame = outcome.answer.frame

    length, degenerate = _ROUND, torch.zeros_like(outcome.converged)
    while not outcome.converged.all():
        tried = ~outcome.converged & (spent >= _ROUND)
        degenerate = tried & (shrunk_by(outcome.answer.frame, start) > DEGENERATE)
        hopeful = ~(outcome.converged | degenerate | frame.whitener[:, -1, -1].isnan())
        (index,) = hopeful.nonzero(as_tuple=True)
        if spent >= settings.budget or not len(index):
            break
        budget = min(length, settings.budget - spent)
        more, _ = _descend(problem.select(index), take(frame, index), settings, budget)
        more = more._replace(iterations=more.iterations + outcome.iterations[index])
        history = _continued(outcome.history, index, more.history)
        outcome = put(outcome._replace(history=None), index, more)._replace(history=history)
        frame, spent, length = outcome.answer.frame, spent + budget, length + _ROUND
    return outcome._replace(answer=outcome.answer._replace(degenerate=degenerate))
