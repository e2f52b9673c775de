"""The one loop: it owns the budget and each problem's convergence."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ..linalg.basics import can_branch
from ..linalg.symbols import Symbol


def map_tensors(function: Callable[..., Tensor], tree: Any, *others: Any) -> Any:
    """Apply ``function`` to matching tensors of nested tuples; anything else passes through."""
    if isinstance(tree, Tensor | Symbol):
        return function(tree, *others)
    if not isinstance(tree, tuple):
        return tree
    items = [map_tensors(function, *matching) for matching in zip(tree, *others)]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def take(tree: Any, index: Tensor) -> Any:
    """Some problems' rows. A tensor with no axes belongs to all problems."""
    return map_tensors(lambda x: x.index_select(0, index) if x.ndim else x, tree)


def put(tree: Any, index: Tensor, values: Any) -> Any:
    return map_tensors(lambda x, new: x.index_copy(0, index, new), tree, values)


def per_problem(value: Tensor, like: Tensor) -> Tensor:
    """Give one value per problem the trailing axes of ``like``."""
    return value[(..., *(None,) * (like.ndim - value.ndim))] if like.ndim > value.ndim else value


def choose(flags: Tensor, if_true: Any, if_false: Any) -> Any:
    return map_tensors(lambda a, b: torch.where(per_problem(flags, a), a, b), if_true, if_false)


def either(flags: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """``choose``, which skips a branch that no problem takes where that can be seen at no cost."""
    if can_branch(flags) and (count := int(flags.sum())) in (0, flags.numel()):
        return if_true() if count else if_false()
    return choose(flags, if_true(), if_false())


class Progress(NamedTuple):
    """``residual`` estimates the relative error. A NaN there or in ``tolerance`` gives up."""

    answer: Any
    residual: Tensor
    tolerance: Tensor | float
    memory: Any = None


class Iteration(Protocol):
    """A method bound to a batch of problems."""

    def step(self, progress: Progress, count: int) -> Progress:
        """Advance, after ``count`` earlier steps. It must not wait for the device."""

    def select(self, index: Tensor) -> Self:
        """The same method on some of the problems."""


class Outcome[State](NamedTuple):
    answer: State
    residual: Tensor
    converged: Tensor
    iterations: Tensor
    history: Tensor | None = None


def iterate(
    method: Iteration,
    progress: Progress,
    max_iter: int,
    keep_history: bool = False,
    first_look: int = 1,
) -> Outcome[Any]:
    """Step each problem until it is done, with one wait for the device per iteration.

    ``progress`` is the first iteration. A problem's outcome is recorded the moment it is done, so
    it does not depend on how long its neighbours take. None is done before ``first_look``.
    """
    size = remaining = len(progress.residual)
    origin = torch.arange(size, device=progress.residual.device)
    active = torch.ones_like(origin, dtype=torch.bool)
    finished: list[tuple[Tensor, Outcome[Any]]] = []
    history = []
    for count in range(1, max_iter + 1):
        residual = progress.residual
        if keep_history:
            row = residual.new_full((size,), torch.nan)
            history.append(row.index_copy_(0, origin, residual.masked_fill(~active, torch.nan)))
        if count < min(first_look, max_iter):
            progress = method.step(progress, count)
            continue
        going = active & (residual > progress.tolerance) if count < max_iter else active & False
        done = (active ^ going).nonzero().squeeze(1)
        if len(done) or not size:
            converged = residual <= progress.tolerance
            outcome = Outcome(progress.answer, residual, converged, torch.full_like(origin, count))
            everyone = len(done) == size
            finished.append((origin, outcome) if everyone else take((origin, outcome), done))
            active, remaining = going, remaining - len(done)
            if not remaining:
                break
            # Dropping problems copies their data, so it waits until half of them are done.
            if 2 * remaining <= len(origin):
                keep = (~active).argsort(stable=True)[:remaining]
                progress, origin, active = take((progress, origin, active), keep)
                method = method.select(keep)
        progress = method.step(progress, count)

    origin, outcome = finished[0]
    if len(finished) > 1:
        origin, outcome = map_tensors(lambda *parts: torch.cat(parts), *finished)
        outcome = take(outcome, origin.argsort())
    return outcome._replace(history=torch.stack(history, -1)) if keep_history else outcome


def secant_length(step: Tensor, change: Tensor, fallback: Tensor | float) -> Tensor:
    """The Barzilai-Borwein step length, from the last step and the fall in the residual."""
    length = torch.linalg.vecdot(step, change) / torch.linalg.vecdot(change, change)
    return torch.where(length > 0, length, fallback)
