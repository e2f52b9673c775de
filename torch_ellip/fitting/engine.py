"""The path of every fit."""

import functools
from collections.abc import Callable

import torch
from torch.nn.functional import pad

from ..linalg.factor import invert_lower
from ..solver.loop import Outcome
from . import compiled
from .batch import Batch
from .chunks import as_problem, chunks, load_samples, merged
from .gradients import differentiate
from .methods import closed_form, has_closed_form, solve
from .problem import Estimate, Problem
from .progress import progress_of
from .samples import Frame
from .settings import Settings
from .solution import Solution, record, values_at
from .start import start
from .unknowns import solve_with_unknowns
from .verdicts import check, first_failure, judge


def fit(batch: Batch) -> Solution:
    """Chunk, check, start, iterate, judge and differentiate.

    Kernels take the first five steps for the plain problems, and leave the rest at ``index``. A
    problem that fails rides along as NaN, under its verdict.
    """
    settings, parts, done = batch.settings, [], 0
    with progress_of(batch.size, settings.progress) as progress, torch.no_grad():
        solution, index = compiled.solve(batch, progress)
        for data, rows, _ in chunks(batch, index):
            samples = load_samples(batch, data, rows, progress.read)
            verdicts = check(samples, rows, settings.trusted)
            problem = as_problem(batch, samples, rows)
            frame, verdicts = start(problem, rows, settings, verdicts)
            outcome = _iterate(problem, frame, settings)
            factor = invert_lower(outcome.answer.frame.whitener)
            verdicts = judge(problem, outcome, factor, verdicts, settings.trusted)
            values = values_at(batch, problem, outcome.answer, factor)
            parts.append(record(batch, values, outcome, verdicts))
            if settings.on_failure == "raise" and verdicts.any():
                raise first_failure(batch, parts[-1], done, index)
            done += len(data)
            progress.solved(len(data) if index is None else 0)
        solution = merged(solution, index, _same_history(parts), batch.home) if parts else solution
    assert solution is not None
    return solution._replace(values=differentiate(batch, solution)) if batch.tracked else solution


def raised(batch: Batch, solution: Solution) -> Solution:
    """A solution that was put together from masked fits, under the batch's own ``on_failure``."""
    if batch.settings.on_failure == "raise" and solution.verdicts.any():
        raise first_failure(batch, solution, 0, None)
    return solution


def _iterate(problem: Problem, frame: Frame, settings: Settings) -> Outcome[Estimate]:
    if has_closed_form(problem, settings):
        return closed_form(problem, frame, settings)
    return (solve_with_unknowns if problem.has_unknowns else solve)(problem, frame, settings)


def _same_history(parts: list[Solution]) -> list[Solution]:
    histories = [part.history for part in parts if part.history is not None]
    width = max((history.shape[1] for history in histories), default=0)
    padded = (pad(x, (0, width - x.shape[1]), value=torch.nan) for x in histories)
    return [part._replace(history=x) for part, x in zip(parts, padded)] or parts


def eager[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Run an estimator as plain code, whatever traces or restricts its caller."""

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            # A solver's control flow depends on its data, so there is no graph to capture.
            return torch.compiler.disable(run)(*arguments, **options)
        if torch.is_inference_mode_enabled():
            # Some solvers use autograd.
            with torch.inference_mode(False), torch.no_grad():
                return run(*arguments, **options)
        return function(*arguments, **options)

    return run
