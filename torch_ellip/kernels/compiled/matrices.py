"""Matrices as samples. A group is held as its packed lower triangles."""

from ..records import FAULTS, LOGDET, TILE, Job, Work
from .algebra import cholesky
from .lanes import Lanes, Mask, at_least, jit, some, splat, sqrt, where
from .memory import Grid, call, corner, every
from .special import log
from .transfer import read, share_of, write

_TINY = 2.3e-308


@jit
def _pack(job: Job, full: Grid, packed: Grid) -> Mask:
    """Pack the Hermitian part of interleaved rows. Returns where that is not the lower triangle."""
    c, entry, skew = job.c, 0, splat(0.0)
    for i in range(job.p):
        for j in range(c * i + 1):
            imaginary = j & (c - 1)
            lower, upper = full[c * i, j], full[j - imaginary, c * i + imaginary]
            upper = -upper if imaginary else upper
            packed[entry] = 0.5 * (lower + upper)
            skew += abs(lower - upper)
            entry += 1
    return skew > 0.0


@jit
def _is_sound(job: Job, own: Work, lift: float) -> Mask:
    """Whether the rows in ``own.factor`` are finite, Hermitian, semidefinite and not zero.

    Both tests are on the correlations, so no channel's unit matters. It leaves the Cholesky factor
    of those, raised by ``lift`` to let a singular matrix pass.
    """
    x, scales, c = own.factor, own.scales, job.c
    size, skew = splat(0.0), splat(0.0)
    for i in range(0, job.size, c):
        size += x[i, i]
        scales[i] = 1.0 / sqrt(x[i, i] + _TINY)
    for i in range(0, job.size, c):
        for j in range(0, i + 1, c):
            scale = scales[i] * scales[j]
            real, mirrored = x[i, j] * scale, x[j, i] * scale
            skew = at_least(skew, abs(real - mirrored))
            x[i, j] = 0.5 * (real + mirrored) + (lift if i == j else 0.0)
            if c == 2:
                imaginary, mirrored = x[i, j + 1] * scale, x[j, i + 1] * scale
                skew = at_least(skew, abs(imaginary + mirrored))
                x[i, j + 1] = 0.5 * (imaginary - mirrored)
                x[i + 1, j], x[i + 1, j + 1] = -x[i, j + 1], x[i, j]
    return cholesky(x, job.size) & (skew <= job.rounding) & (size > 0.0)


@jit
def _log_determinant(job: Job, own: Work) -> Lanes:
    total = splat(0.0)
    for i in range(0, job.size, job.c):
        total += log(own.factor[i, i] / own.scales[i])
    return 2.0 * total


@jit
def _load_products(job: Job, work: Work, own: Work, group: int, packed: Grid) -> None:
    """For a few channels, a vector's outer product is the cheaper thing to sweep."""
    x, entry, present = own.scales, 0, share_of(job, work, group) > 0.0
    read(job, job.data, work.block, group, x, 1, job.size)
    for j in range(job.size):
        x[j] = where(present, x[j], 0.0) - work.location[j]
    for i in range(0, job.size, job.c):
        for j in range(0, i + 1, job.c):
            packed[entry + j] = x[i] * x[j]
            if job.c == 2:
                packed[entry + j] += x[i + 1] * x[j + 1]
                if j < i:
                    packed[entry + j + 1] = x[i + 1] * x[j] - x[i] * x[j + 1]
        entry += i + 1


@jit
def _load(job: Job, work: Work, own: Work, group: int, packed: Grid) -> None:
    """The first visit checks a group. Later ones read half of it, unless the halves differ."""
    share = share_of(job, work, group)
    if work.loaded and not work.skewed:
        read(job, job.data, work.block, group, packed, 0, 0)
    else:
        read(job, job.data, work.block, group, every(own.factor, job.c), job.p, job.size)
        if some(_pack(job, own.factor, packed)):
            work.skewed = 1
    if not work.loaded and (job.checks or job.estimates_n) and some(share > 0.0):
        sound = _is_sound(job, own, 0.0 if job.estimates_n else job.p * job.rounding)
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
        for g in range(0 if job.resident and work.loaded else count):
            if job.outer:
                _load_products(job, work, own, first + g, corner(tile, g, 0))
            else:
                _load(job, work, own, first + g, corner(tile, g, 0))
        forms, weights = own.tile_forms, own.tile_weights
        for g in range(0, count, TILE):
            a = b = c = d = splat(0.0)
            for e in range(entries):
                x = coefficients[e]
                a, b = a + x * tile[g, e], b + x * tile[g + 1, e]
                c, d = c + x * tile[g + 2, e], d + x * tile[g + 3, e]
            forms[g], forms[g + 1], forms[g + 2], forms[g + 3] = a, b, c, d
        for g in range(count if job.shrinks else 0):
            own.tile_traces[g] = 0.0
            for i in range(job.p):
                own.tile_traces[g] += tile[g, job.c * i * (i + 1) // 2 + i]
        if not call(job.weigh, job, work, own, first, count):
            continue
        for g in range(0, count, TILE):
            a, b, c, d = weights[g], weights[g + 1], weights[g + 2], weights[g + 3]
            for e in range(entries):
                half = sums[e] + a * tile[g, e] + b * tile[g + 1, e]
                sums[e] = half + c * tile[g + 2, e] + d * tile[g + 3, e]
    return 0


def screen_matrices(job: Job, work: Work, own: Work, start: int, stop: int) -> int:
    """Write 1 to ``job.weights`` for each sound matrix, and 0 for the others."""
    for group in range(start, min(stop, job.groups)):
        read(job, job.data, 0, group, every(own.factor, job.c), job.p, job.size)
        own.numbers[0] = where(_is_sound(job, own, job.p * job.rounding), 1.0, 0.0)
        write(job, job.weights, 0, group, own.numbers, 1, 1)
    return 0
