"""Matrices as samples. A group is held as its packed lower triangles."""

from ..records import FAULTS, LOGDET, START, TILE, Job, Work
from .lanes import Lanes, Mask, jit, some, splat, where
from .memory import Grid, call, corner, every
from .screens import is_sound
from .special import log
from .transfer import gather, place_of, read, share_of


@jit
def _pack(job: Job, full: Grid, packed: Grid) -> Mask:
    """Pack the Hermitian part of interleaved rows. Returns where that is not the lower triangle."""
    c, skew = job.c, splat(0.0)
    for i in range(0, job.size, c):
        for j in range(0, i + 1, c):
            lower, upper = full[i, j], full[j, i]
            packed[j], skew = 0.5 * (lower + upper), skew + abs(lower - upper)
        for j in range(0, i if c == 2 else 0, 2):
            lower, upper = full[i, j + 1], full[j, i + 1]
            packed[j + 1], skew = 0.5 * (lower - upper), skew + abs(lower + upper)
        packed = corner(packed, 0, i + 1)
    return skew > 0.0


@jit
def _log_determinant(job: Job, own: Work) -> Lanes:
    total = splat(0.0)
    for i in range(0, job.size, job.c):
        total += log(own.factor[i, i] / own.scales[i])
    return 2.0 * total


@jit
def _load_products(job: Job, work: Work, own: Work, first: int, count: int, tile: Grid) -> None:
    """For a few channels, a vector's outer product is the cheaper thing to sweep."""
    data, c = job.data, job.c
    part, x = 4 if data.single else 8, own.scales
    for g in range(count):
        address, step, last = place_of(job, data, work.block, first + g)
        present, packed = share_of(job, work, first + g) > 0.0, corner(tile, g, 0)
        for i in range(job.p):
            for k in range(c):
                value = gather(data, address + i * data.column + k * part, step, last)
                x[c * i + k] = where(present, value, 0.0) - work.location[c * i + k]
        entry = 0
        for i in range(0, job.size, c):
            real, imaginary = x[i], x[i + 1] if c == 2 else splat(0.0)
            for j in range(0, i, c):
                u, v = x[j], x[j + 1] if c == 2 else splat(0.0)
                packed[entry + j] = real * u + imaginary * v
                if c == 2:
                    packed[entry + j + 1] = imaginary * u - real * v
            packed[entry + i] = real * real + imaginary * imaginary
            entry += i + 1


@jit
def _load(job: Job, work: Work, own: Work, group: int, packed: Grid) -> None:
    """The first visit checks a group. Later ones read half of it, unless the halves differ."""
    share = share_of(job, work, group)
    if work.loaded and not work.skewed:
        read(job, job.data, work.block, group, packed, 0, job.size)
    else:
        read(job, job.data, work.block, group, every(own.factor, job.c), job.p, job.size)
        if some(_pack(job, own.factor, packed)):
            work.skewed = 1
    if not work.loaded and (job.checks or job.estimates_n) and some(share > 0.0):
        sound = is_sound(job, own, 0.0 if job.estimates_n else job.p * job.rounding)
        own.tallies[FAULTS] += where(sound, 0.0, share)
        if job.estimates_n:
            own.tallies[LOGDET] += where(share > 0.0, share * _log_determinant(job, own), 0.0)
    for entry in range(job.entries if job.sample_weight.address else 0):
        packed[entry] = where(share > 0.0, packed[entry], 0.0)


def sweep_matrices(job: Job, work: Work, own: Work, start: int, stop: int) -> int:
    """For the groups from ``start`` to ``stop``: their forms, their weights, and the sum."""
    coefficients, sums, entries = work.coefficients, own.packed_sum, job.entries
    for first in range(start, stop, job.tile):
        count = min(job.tile, stop - first)
        tile = corner(work.samples, first, 0) if job.resident else own.samples
        fresh = 0 if job.resident and work.loaded else count
        if job.outer:
            _load_products(job, work, own, first, fresh, tile)
        for g in range(0 if job.outer else fresh):
            _load(job, work, own, first + g, corner(tile, g, 0))
        forms, weights = own.tile_forms, own.tile_weights
        # The start's forms are the traces.
        starting = work.phase == START
        for g in range(0, 0 if starting else count, TILE):
            a = b = c = d = splat(0.0)
            for e in range(entries):
                x = coefficients[e]
                a, b = a + x * tile[g, e], b + x * tile[g + 1, e]
                c, d = c + x * tile[g + 2, e], d + x * tile[g + 3, e]
            forms[g], forms[g + 1], forms[g + 2], forms[g + 3] = a, b, c, d
        for g in range(count if job.shrinks or starting else 0):
            trace = splat(0.0)
            for i in range(job.p):
                trace += tile[g, job.c * i * (i + 1) // 2 + i]
            own.tile_traces[g], forms[g] = trace, trace if starting else forms[g]
        if not call(job.weigh, job, work, own, first, count):
            continue
        for g in range(0, count, TILE):
            a, b, c, d = weights[g], weights[g + 1], weights[g + 2], weights[g + 3]
            for e in range(entries):
                half = a * tile[g, e] + b * tile[g + 1, e]
                sums[e] += half + c * tile[g + 2, e] + d * tile[g + 3, e]
    return 0
