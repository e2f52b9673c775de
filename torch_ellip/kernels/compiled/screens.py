"""Whether matrices are finite, Hermitian, semidefinite and not zero.

Both tests are on the correlations, so no channel's unit matters. The diagonal is raised by p times
the rounding before it is factorized, which lets a singular matrix pass.
"""

from ..records import LANE_BYTES, TILE, WIDTH, Job, Work
from .algebra import cholesky
from .lanes import Lanes, Mask, at_least, counting_from, jit, lane_sum, some, splat, sqrt, where
from .memory import Grid, corner, every, lane_of, prefetch, scatter_single, tile_product
from .transfer import gather, read, write_number

_TINY = 2.3e-308


@jit
def is_sound(job: Job, own: Work, lift: float) -> Mask:
    """For a matrix in each lane, as rows in ``own.factor``. It leaves their Cholesky factors."""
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


def screen_matrices(job: Job, work: Work, own: Work, start: int, stop: int) -> int:
    """Write 1 to ``job.weights`` for each sound matrix, and 0 for the others."""
    for group in range(start, stop):
        read(job, job.data, 0, group, every(own.factor, job.c), job.p, job.size)
        sound = is_sound(job, own, job.p * job.rounding)
        write_number(job, job.weights, 0, group, where(sound, 1.0, 0.0))
    return 0


@jit
def _read_correlations(job: Job, address: int, real: Grid, imaginary: Grid, scales: Grid) -> Mask:
    """One matrix's lower part, eight rows to the lanes. Returns where it fails a quick test."""
    data, size, skew = job.data, splat(0.0), splat(0.0)
    down, across, part = data.row, data.column, 4 if data.single else 8
    for b in range(-(-job.p // WIDTH)):
        top, last = b * WIDTH, min(job.p - b * WIDTH, WIDTH) - 1
        diagonal = gather(data, address + top * (down + across), down + across, last)
        size, scales[b] = size + diagonal, 1.0 / sqrt(diagonal + _TINY)
        for k in range(top + last + 1):
            scale = scales[b] * lane_of(scales, 0, k // WIDTH, k % WIDTH)
            lower, upper = address + top * down + k * across, address + k * down + top * across
            x, y = (
                gather(data, lower, down, last) * scale,
                gather(data, upper, across, last) * scale,
            )
            lift = where(abs(counting_from(top) - k) > 0.0, 0.0, job.p * job.rounding)
            real[b, k], skew = 0.5 * (x + y) + lift, at_least(skew, abs(x - y))
            if job.c == 2:
                x = gather(data, lower + part, down, last) * scale
                y = gather(data, upper + part, across, last) * scale
                imaginary[b, k], skew = 0.5 * (x - y), at_least(skew, abs(x + y))
    return ~(skew <= job.rounding) | ~(lane_sum(size) > 0.0)


@jit
def _last_pivot(job: Job, real: Grid, imaginary: Grid, panel: Grid, ahead: int) -> Lanes:
    """Factorize what ``_read_correlations`` left. A failure reaches the last pivot.

    Meanwhile it fetches the next matrix from ``ahead``, which no processor would foresee.
    """
    blocks, pivot, both = -(-job.p // WIDTH), splat(1.0), job.c == 2
    end = ahead + job.data.sample
    for first in range(0, job.p, TILE):
        top, stop, twin = first // WIDTH, min(first + TILE, job.p), corner(panel, TILE, 0)
        for j in range(TILE):
            for k in range(first):
                panel[j, k] = lane_of(real, top, k, first % WIDTH + j)
                if both:
                    twin[j, k] = lane_of(imaginary, top, k, first % WIDTH + j)
        for b in range(top, blocks, TILE):
            for _ in range(TILE * job.c):
                prefetch(ahead, LANE_BYTES)
                ahead += WIDTH * LANE_BYTES if ahead < end else 0
            x, y = corner(real, b, 0), corner(imaginary, b, 0)
            tile_product(corner(x, 0, first), x, panel, first, -1)
            if both:
                tile_product(corner(x, 0, first), y, twin, first, -1)
                tile_product(corner(y, 0, first), y, panel, first, -1)
                tile_product(corner(y, 0, first), x, twin, first, 1)
        for j in range(first, stop):
            pivot = lane_of(real, top, j, j % WIDTH)
            inverse = 1.0 / sqrt(pivot)
            for b in range(top, blocks):
                real[b, j] *= inverse
                if both:
                    imaginary[b, j] *= inverse
            for k in range(j + 1, stop):
                u, v = lane_of(real, top, j, k % WIDTH), lane_of(imaginary, top, j, k % WIDTH)
                for b in range(top, blocks):
                    real[b, k] -= real[b, j] * u
                    if both:
                        real[b, k] -= imaginary[b, j] * v
                        imaginary[b, k] -= imaginary[b, j] * u - real[b, j] * v
    return pivot


def screen_large(job: Job, work: Work, own: Work, start: int, stop: int) -> int:
    """The same, a matrix at a time, since eight large ones would not stay in the cache."""
    real = own.factor
    imaginary = corner(real, (job.c - 1) * (job.p // WIDTH + TILE), 0)
    for index in range(start, stop):
        address = job.data.address + index * job.data.sample
        faulty = _read_correlations(job, address, real, imaginary, own.scales)
        faulty |= ~(_last_pivot(job, real, imaginary, own.spare, address + job.data.sample) > 0.0)
        place = job.weights.address + index * job.weights.sample
        scatter_single(place, 0, 0, 0.0 if some(faulty) else 1.0)
    return 0
