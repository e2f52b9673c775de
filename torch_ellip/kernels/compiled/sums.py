"""What goes into a sweep and what comes out of it, for either kind of sample."""

import math

from ..records import LOWER_LEFT, LOWER_OUT, LOWER_RIGHT, POWER, TALLIES, Job, Work
from .algebra import congruence, mirror, multiply
from .lanes import Lanes, at_least, jit, lane_max, splat, where
from .memory import Grid, corner
from .transfer import drain, is_real, over_samples, read_number


@jit
def open_block(job: Job, work: Work, block: int) -> Lanes:
    """Begin these problems. Returns how many of their samples have a positive weight."""
    work.block, work.steps, work.loaded, work.skewed = block, 0, 0, 0
    work.going, work.iterations, work.error = 1.0, 0.0, math.nan
    work.largest_share = 1 / job.count
    if not job.sample_weight.address:
        return splat(job.count)
    mass = usable = largest = splat(0.0)
    for group in range(job.padded_groups):
        weight = read_number(job, job.sample_weight, block, group) * is_real(job, group)
        work.shares[group] = weight
        mass, usable = mass + weight, usable + where(weight > 0.0, 1.0, 0.0)
    inverse = 1.0 / over_samples(job, mass)
    for group in range(job.padded_groups):
        share = work.shares[group] = work.shares[group] * inverse
        largest = at_least(largest, share)
    work.largest_share = largest if job.together > 1 else lane_max(largest)
    return over_samples(job, usable)


@jit
def set_coefficients(job: Job, work: Work, x: Grid) -> None:
    """Make the sweep's forms tr(x·S), from the lower triangle of x."""
    c, entry = job.c, 0
    for i in range(0, job.size, c):
        for j in range(i):
            work.coefficients[entry + j] = x[i, j] * (-2.0 if j & (c - 1) else 2.0)
        work.coefficients[entry + i] = x[i, i]
        entry += i + 1


@jit
def collect(job: Job, work: Work, whiten: bool) -> None:
    """Leave a sweep's weighted sum in ``residual``, its pull in ``shift``, and its tallies in
    ``numbers``. Vectors come whitened, and matrices are whitened here if asked.
    """
    size, c, x = job.size, job.c, work.residual
    work.loaded = 1
    drain(job, work.tallies, work.numbers, TALLIES)
    drain(job, work.pull, work.shift, size if job.locates else 0)
    entry = 0
    for i in range(0, size, c if job.matrices else 1):
        source = corner(work.packed_sum, 0, entry) if job.matrices else corner(work.sum, i, 0)
        drain(job, source, corner(x, i, 0), i + 1)
        entry += i + 1
    for i in range(0, size if c == 2 else 0, 2):
        for j in range(0, i + 1, 2):
            if job.matrices:
                real, imaginary = x[i, j], x[i, j + 1]
            else:
                real, imaginary = x[i, j] + x[i + 1, j + 1], x[i + 1, j] - x[i, j + 1]
            imaginary = imaginary if j < i else splat(0.0)
            x[i, j], x[i, j + 1], x[i + 1, j], x[i + 1, j + 1] = real, -imaginary, imaginary, real
    if job.matrices and whiten:
        mirror(x, size)
        congruence(x, work.whitener, x, work.spare, size, LOWER_LEFT)


@jit
def shrink_sum(job: Job, work: Work) -> None:
    """Shrink what ``collect`` left, toward the identity as the frame sees it."""
    size, x, target = job.size, work.residual, work.spare
    multiply(target, work.whitener, work.whitener, size, size, size, LOWER_OUT | LOWER_RIGHT)
    power = work.numbers[POWER] / job.p
    for i in range(size):
        for j in range(i + 1):
            x[i, j] += work.shrinkage * (power * target[i, j] - x[i, j])


@jit
def secant(job: Job, work: Work) -> tuple[Lanes, Lanes]:
    """The square of the residual's norm, and Barzilai and Borwein's ratio of the next step's
    length to the last. ``residual``, ``shift`` and ``changes`` become the previous ones.
    """
    square = overlap = fall = splat(0.0)
    for j in range(job.unknowns):
        new, old = work.changes[j] * work.reaches[j], work.previous_changes[j]
        change, work.previous_changes[j] = old - new, new
        square, overlap, fall = square + new * new, overlap + old * change, fall + change * change
    for i in range(0, job.size, job.c):
        for j in range(i + 1):
            new, old = work.residual[i, j] * work.unit, work.previous[i, j]
            copies = 2.0 if j < i else 1.0
            change, work.previous[i, j] = old - new, new
            square += copies * new * new
            overlap, fall = overlap + copies * old * change, fall + copies * change * change
    for j in range(job.size if job.locates else 0):
        new, old = work.shift[j] * work.reach, work.previous_shift[j]
        change, work.previous_shift[j] = old - new, new
        square, overlap, fall = square + new * new, overlap + old * change, fall + change * change
    return square, overlap / fall
