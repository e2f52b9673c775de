"""Run a job: fetch its compiled pieces, and hand them to the threads in short calls."""

import ctypes
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from .plan import Plan, Shape, make_plan
from .records import Job

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PIECE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)
_PLAN_BYTES = Job.begin.offset
_PER_PROBLEM = {"parameters", "given_whitener", "given_location", "report"}
_PER_PROBLEM |= {"scatter", "location", "whitener"}
# Whether each dtype is single, and whether it is complex.
_KINDS = {"f": (1, 0), "d": (0, 0), "F": (1, 1), "D": (0, 1)}
# Making a plan costs as much as a small fit, so the last few are kept. One in use is taken out.
_KEPT_PLANS, _KEPT_BYTES = 8, 2**24
_plans: dict[Shape, Plan] = {}


class Team(NamedTuple):
    """``run(function, argument)`` calls a C function on ``size`` threads, and waits for them."""

    size: int
    run: Callable[[Any, int], object]


class Listeners(NamedTuple):
    """They hear how many more problems are solved, and of each read of one problem's samples."""

    solved: Callable[[int], object]
    read: Callable[[int], object]


SILENT = Listeners(id, id)


def _compile(name: str, single: bool) -> Any:
    from .compiled.pieces import compile_piece

    return compile_piece(name, single)


@functools.cache
def piece(name: str, single: bool = False) -> Any:
    # LLVM calls back into Python, where a KeyboardInterrupt is lost. Only the main thread gets one.
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(_compile, name, single).result()
    finally:
        pool.shutdown(wait=False)


@functools.cache
def _driver() -> Any:
    return TASK(piece("drive").address)


def _strided(array: np.ndarray, has_samples: bool) -> tuple[int, ...]:
    """Describe ``(B, [K,] [[rows,] columns])`` as a ``Strided``. B may be 1 for all problems."""
    problem, *rest = array.strides
    steps = problem * (len(array) > 1), rest.pop(0) if has_samples else 0, *(0, 0, *rest)[-2:]
    return array.ctypes.data, *_KINDS[array.dtype.char], *steps


def launch(
    shape: Shape,
    options: Job,
    arrays: Iterable[tuple[str, np.ndarray | None]],
    team: Team,
    progress: Listeners = SILENT,
) -> None:
    """Run a job with these options, and these arrays by their fields' names."""
    kept = _plans.pop(shape, None)
    plan, fresh = kept or make_plan(shape), kept is None
    job, driver = Job.from_buffer_copy(options), _driver()
    ctypes.memmove(ctypes.addressof(job), ctypes.addressof(plan.job), _PLAN_BYTES)
    for name, array in arrays:
        if array is not None:
            setattr(job, name, _strided(array, name not in _PER_PROBLEM))
    address = ctypes.addressof(job)

    def drive(start: int, stop: int) -> None:
        job.start, job.stop, job.next_task, job.next_slot = start, stop, 0, 0
        if plan.threaded:
            team.run(driver, address)
        else:
            driver(address)

    def alone(function: int, block: int) -> int:
        return _PIECE(function)(address, job.works, job.works, block, 0) if function else 0

    if job.shared:
        for block in range(job.problems):
            going = alone(job.begin, block) + 1
            while going:
                for start in range(0, job.padded_groups, plan.stride):
                    drive(start, min(start + plan.stride, job.padded_groups))
                going = alone(job.advance, 0)
                progress.read(1)
            progress.solved(1)
    else:
        blocks = -(-job.problems // job.together)
        for start in range(0, blocks, plan.stride):
            drive(start, min(start + plan.stride, blocks))
            progress.solved(min(plan.stride * job.together, job.problems - start * job.together))
    if plan.memory.nbytes <= _KEPT_BYTES:
        held = sum(other.memory.nbytes for other in list(_plans.values())) if fresh else 0
        if len(_plans) >= _KEPT_PLANS or held + plan.memory.nbytes > _KEPT_BYTES:
            _plans.clear()
        _plans[shape] = plan
