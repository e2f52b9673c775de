"""How a launch spreads over lanes and threads, and the memory that this takes."""

import ctypes
from typing import NamedTuple

import numpy as np

from . import records
from .records import LANE_BYTES, TERMS, TILE, WIDTH, Job, Work

# Costs are counted in operations on lanes, of which a core does about a thousand in 0.25 µs.
_TYPICAL_SWEEPS = 8
_RELOADING = 8
_WORTH_A_THREAD = 200_000
_WORTH_SHARING = 100_000
# Python hears Ctrl-C between calls, so a typical one ends after this much on each thread.
_CALL = 200_000_000
_LARGEST_IN_LANES = 48
# Eight problems at once share the p×p algebra, but wait for the slowest, and may fill the cache.
_CROWDING = (1.1, 1.5)
_FIRST_LEVEL, _SECOND_LEVEL, _LAST_LEVEL = 2**15, 2**20, 2**23


_Grids = dict[str, tuple[int, int]]


class Shape(NamedTuple):
    """All that decides a plan."""

    problems: int
    count: int  # type: ignore[assignment]
    p: int
    c: int
    matrices: bool
    threads: int
    input_bytes: int
    # The rows of ``records.PER_SAMPLE`` that the job uses, beside the samples.
    # A screen has none.
    rows: tuple[str, ...] = ()

    @property
    def screens_singly(self) -> bool:
        return not self.rows and self.c * self.p > _LARGEST_IN_LANES


class Plan(NamedTuple):
    job: Job
    memory: np.ndarray
    # Whether to call on the threads, and how many tasks or groups one call takes.
    threaded: bool
    stride: int


def _parts_of(count: int, size: int) -> int:
    return -(-count // size)


def _padded(count: int) -> int:
    return _parts_of(count, TILE) * TILE


def _room(input_bytes: int, owners: int) -> int:
    """Samples stay in lanes between sweeps, if that takes little beside the input and the cache."""
    return max(_SECOND_LEVEL, min(_LAST_LEVEL, input_bytes // (3 * owners)))


def _fit_grids(job: Job, rows: tuple[str, ...]) -> tuple[_Grids, _Grids]:
    """The rows and columns of each thread's own grids, and of those that grow with the samples."""
    size, groups = _padded(job.size), job.padded_groups
    # An odd number of lanes to a row keeps a column from falling into one set of the cache.
    width = (job.entries + 1 if job.matrices else size) | 1
    own = dict.fromkeys(records.SQUARES.split(), (size, size | 1))
    own |= dict.fromkeys(records.COLUMNS.split(), (1, size))
    own |= dict.fromkeys(records.PER_GROUP.split(), (1, job.tile))
    own |= dict.fromkeys(records.SHORT.split(), (1, len(records.REPORT)))
    if job.matrices:
        own |= dict.fromkeys(records.PACKED.split(), (1, width))
    else:
        own |= dict.fromkeys(records.TILES.split(), (job.tile, width))
    per_sample = {name: (TERMS.get(name, 1), groups) for name in rows}
    if job.resident:
        return own, per_sample | {"samples": (groups, width)}
    return own | {"samples": (job.tile, width)}, per_sample


def _lay_out(job: Job, own: _Grids, per_sample: _Grids) -> np.ndarray:
    """Give each thread its ``Work``, with every grid in place."""
    header = _parts_of(ctypes.sizeof(Work), LANE_BYTES)
    own_lanes, sample_lanes = (sum(a * b for a, b in x.values()) for x in (own, per_sample))
    job.work_bytes = (header + own_lanes) * LANE_BYTES
    owners = 1 if job.shared else job.slots
    total = job.slots * job.work_bytes + (owners * sample_lanes + 1) * LANE_BYTES
    memory = np.zeros(total, np.uint8)
    job.works = _parts_of(memory.ctypes.data, LANE_BYTES) * LANE_BYTES

    def place(work: Work, grids: _Grids, address: int) -> int:
        for name, (height, length) in grids.items():
            setattr(work, name, (address, length, 1))
            address += height * length * LANE_BYTES
        return address

    free = job.works + job.slots * job.work_bytes
    for slot in range(job.slots):
        start = job.works + slot * job.work_bytes
        work = Work.from_address(start)
        place(work, own, start + header * LANE_BYTES)
        free = place(work, per_sample, free) if slot < owners else free
    return memory


def _screen_plan(shape: Shape) -> Plan:
    p, c, count, singly = shape.p, shape.c, shape.count, shape.screens_singly
    size = _padded(p if singly else c * p)
    tasks = count if singly else _parts_of(count, WIDTH)
    cost = (100 + (c * p) ** 2 * (40 + c * p) // 6) // (WIDTH if singly else 1)
    slots = shape.threads if tasks > 1 and tasks * cost > _WORTH_A_THREAD else 1
    job = Job(shared=1, parts=slots, grain=1, slots=slots, problems=1, count=count, together=1)
    Job.__init__(job, p=p, c=c, size=c * p, groups=tasks, padded_groups=tasks)
    height = c * (p // WIDTH + TILE) if singly else size
    own = {"factor": (height, size | 1), "spare": (2 * TILE, size | 1), "scales": (1, size)}
    memory = _lay_out(job, own, {})
    return Plan(job, memory, slots > 1, max(1, _CALL // cost) * slots)


def make_plan(shape: Shape) -> Plan:
    if not shape.rows:
        return _screen_plan(shape)
    problems, count, p, c, matrices, threads, given, rows = shape
    size = c * p
    entries = c * p * (p - 1) // 2 + p if matrices else _padded(size)
    per_group = 30 + (3 * entries if matrices else entries * (entries + 8))
    algebra = 1000 + _padded(size) ** 2 * (10 + size) // (1 if matrices else 2)

    def groups(together: int) -> int:
        return _padded(_parts_of(count * together, WIDTH))

    def sweep(together: int) -> int:
        kept = groups(together) * entries * LANE_BYTES <= _room(given, threads)
        passing = per_group + (0 if kept else _RELOADING * entries)
        return groups(together) * passing + algebra + (together == 1) * 4 * size * size

    crowded = groups(WIDTH) * entries * LANE_BYTES > _SECOND_LEVEL // 2
    across = _parts_of(problems, WIDTH * threads) * sweep(WIDTH) * _CROWDING[crowded]
    fits = groups(WIDTH) * entries * LANE_BYTES <= _LAST_LEVEL
    together = WIDTH if fits and across < _parts_of(problems, threads) * sweep(1) else 1
    blocks, cost = _parts_of(problems, together), sweep(together)
    few = blocks < 2 * threads and threads > 1 and groups(together) * per_group > _WORTH_SHARING
    shared = together == 1 and (few or cost * 20 > _CALL)
    threaded = threads > 1 and (shared or blocks > 1)
    threaded &= blocks * cost * _TYPICAL_SWEEPS > _WORTH_A_THREAD
    slots = (threads if shared else min(threads, blocks)) if threaded else 1

    tile = _FIRST_LEVEL // ((1 if matrices else 3) * entries * LANE_BYTES) // TILE * TILE
    tile = max(TILE if matrices else 4 * TILE, tile)
    job = Job(
        shared=shared,
        parts=slots if shared else 1,
        grain=TILE,
        slots=slots,
        problems=problems,
        count=count,
        p=p,
        c=c,
        size=size,
        matrices=matrices,
        entries=entries,
        together=together,
        groups=_parts_of(count * together, WIDTH),
        padded_groups=groups(together),
        tile=min(tile, groups(together)),
        resident=groups(together) * entries * LANE_BYTES <= _room(given, 1 if shared else slots),
    )
    work = per_group + matrices * size**3 // 4 if shared else cost * _TYPICAL_SWEEPS
    stride = max(1, _CALL // work) * slots
    return Plan(
        job, _lay_out(job, *_fit_grids(job, rows)), threaded, _padded(stride) if shared else stride
    )
