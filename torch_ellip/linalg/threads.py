"""Spread kernels, and LAPACK calls that torch makes one after another, over torch's own threads.

Python threads would not do. After each parallel operation torch's OpenMP threads spin for
milliseconds, so a new thread has to share a core with one, and gains almost nothing. Work given to
that same team starts at once, obeys ``torch.set_num_threads``, and runs LAPACK serially inside.
"""

import contextlib
import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..kernels.launch import TASK, Team
from .basics import can_branch

_FIRST_PROCESS = os.getpid()


@functools.cache
def _openmp_entry() -> Any:
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes, entry.restype = [TASK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return entry


def _parallel_region() -> Any:
    """What ``#pragma omp parallel`` compiles to, in the runtime that torch links; or None.

    A forked child would wait forever for its parent's threads.
    """
    return _openmp_entry() if os.getpid() == _FIRST_PROCESS else None


def _run_on_team(task: Any, argument: int | None) -> None:
    # The whole team, since OpenMP ends the threads that a smaller region leaves out.
    size = torch.get_num_threads()
    if (region := _parallel_region()) is not None:
        region(task, argument, size, 0)
        return
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(task, [argument] * size))


def team() -> Team:
    return Team(torch.get_num_threads(), _run_on_team)


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """ctypes drops a KeyboardInterrupt that is raised as a callback begins or ends."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])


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

    with _interrupts_deferred():
        _run_on_team(TASK(work), None)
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
