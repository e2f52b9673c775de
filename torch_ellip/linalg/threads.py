"""Spread LAPACK calls, which torch makes one after another, over torch's own threads.

Python threads would not do. After each parallel operation torch's OpenMP threads spin for
milliseconds, so a new thread has to share a core with one, and gains almost nothing. Work given to
that same team starts at once, obeys ``torch.set_num_threads``, and runs LAPACK serially inside.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .basics import can_branch

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _parallel_region() -> Any:
    """What ``#pragma omp parallel`` compiles to, in the runtime that torch links; or None."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes, entry.restype = [_TASK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return entry


def map_on_threads(function: Callable[[Tensor], Any], pieces: tuple[Tensor, ...]) -> list[Any]:
    """``function`` of each piece. It must need no gradient, nor any other per-thread state."""
    results: list[Any] = [None] * len(pieces)
    errors: list[BaseException] = []
    waiting = list(enumerate(pieces))

    def work(_: Any) -> None:
        try:
            for _ in pieces:
                try:
                    index, piece = waiting.pop()
                except IndexError:
                    return
                results[index] = function(piece)
        except BaseException as error:  # ctypes would print it and carry on.
            errors.append(error)

    # The whole team, since OpenMP ends the threads that a smaller region leaves out.
    _parallel_region()(_TASK(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return results


def thread_count(x: Tensor, grain: int) -> int:
    """How many threads a batch of matrices repays, at ``grain`` entries or more for each."""
    if not can_branch(x):
        return 1
    count = x.numel() // max(grain, x.shape[-1] ** 2)
    if count < 2 or _parallel_region() is None:
        return 1
    return 1 if x.requires_grad and torch.is_grad_enabled() else min(count, torch.get_num_threads())


def join(parts: list[Tensor], batch: torch.Size) -> Tensor:
    """Concatenate results, keeping LAPACK's column-major layout."""
    if parts[0].ndim < 3:
        return torch.cat(parts).view(batch + parts[0].shape[1:])
    return torch.cat([part.mT for part in parts]).view(batch + parts[0].shape[1:]).mT


def across_threads(
    function: Callable[[Tensor], tuple[Tensor, ...]], x: Tensor, grain: int
) -> tuple[Tensor, ...]:
    """A function of square matrices ``(..., p, p)``, on as many threads as that repays."""
    threads = thread_count(x, grain)
    if threads == 1:
        return function(x)
    results = map_on_threads(function, x.detach().flatten(0, -3).chunk(threads))
    return tuple(join(list(parts), x.shape[:-2]) for parts in zip(*results))
