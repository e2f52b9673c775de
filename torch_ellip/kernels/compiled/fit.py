"""A whole fit, as the three things that the driver asks: begin, then advance after each sweep.

It is the torch code's fixed point with one visit to the samples a step: the scale and any unknowns
are solved on the forms that the sweep left behind, and take effect in the next.
"""

import math

from ..formulas import GAUSSIAN, TEXTURED, TYLER
from ..records import (
    FAULTS,
    FREE,
    LOCATE,
    LOGDET,
    MASS,
    PULL_MASS,
    PULL_SQUARE,
    START,
    STEP,
    Job,
    Work,
)
from .algebra import (
    add_unwhitened,
    cholesky,
    lower_gram,
    scale_lower,
    set_identity,
    solve_lower,
    trace,
)
from .lanes import Lanes, at_least, at_most, jit, some, sqrt, where
from .memory import call
from .special import exp, log
from .sums import collect, open_block, secant, set_coefficients, shrink_sum
from .transfer import complete_rows, read, read_matrix
from .weights import unit_determinant

# A problem that is flatter than this, or that gains nothing for this many steps, is a hard one.
_FLATTEST = 100.0
_MAX_STALLS = 12
# The least spread, relative to the location, that one float can centre.
_LEAST_SPREAD = 1e-7


def begin_fit(job: Job, work: Work, own: Work, block: int, unused: int) -> int:
    usable, numbers = open_block(job, work, block), work.numbers
    read(job, job.parameters, block, 0, numbers, 1, 5)
    work.n, work.shrinkage = numbers[0], numbers[1]
    work.first, work.second, work.third = numbers[2], numbers[3], numbers[4]
    work.d, work.mean_precision, work.decrement = work.n * job.size, 1.0, 0.0
    work.best, work.stalls, work.flatness = math.inf, 0.0, 1.0
    work.drift, work.reach, work.unit = 0.0, 0.0, 1.0
    if job.outer or not job.matrices:
        work.going = where((usable > job.p + 1) | (work.shrinkage > 0.0), 1.0, 0.0)
    for j in range(job.size):
        work.location[j] = 0.0
    if job.given_location.address and not job.locates:
        read(job, job.given_location, block, 0, work.location, 1, job.size)
    set_identity(work.whitener, job.size)
    work.phase = LOCATE if job.locates else START
    return 0


def start_fit(job: Job, work: Work, own: Work, unused: int, also_unused: int) -> int:
    """Whiten by the first sum. Like a step, it leaves a ``stretch`` that is still to be applied."""
    size, numbers = job.size, work.numbers
    work.mean_logdet = numbers[LOGDET]
    sound = numbers[FAULTS] <= 0.0
    for j in range(size if job.locates else 0):
        least = _LEAST_SPREAD * work.location[j]
        sound &= work.residual[j, j] > least * least
    work.going = where(sound & cholesky(work.residual, size), work.going, 0.0)
    solve_lower(work.residual, work.whitener, size)
    work.phase, work.stretch = STEP, 0.0
    if job.kind == GAUSSIAN and not job.refine:
        if not job.forms.address:
            work.iterations, work.error, work.going = work.going, 0.0, 0.0
            work.drift = log(work.n)
            return 0
    elif job.given_whitener.address or job.given_location.address:
        if job.given_location.address and job.locates == FREE:
            read(job, job.given_location, work.block, 0, work.location, 1, size)
        if job.given_whitener.address:
            read_matrix(job, job.given_whitener, work.block, work.whitener)
            return 0
    if not job.matrices or job.kind == GAUSSIAN:
        work.stretch = log(work.n)
    elif job.fixes_scale:
        # The sum has trace 1/c, under which each form will be about c·p times what it is now.
        work.stretch = log(work.d * numbers[MASS])
        call(job.solve_scale, job, work, work, 0, 0)
        work.stretch -= math.log(size)
    return 0


@jit
def _stop(job: Job, work: Work, error: Lanes) -> None:
    """Record the problems that are solved, and give up those that are hard."""
    going = work.going > 0.0
    solved = going & (error <= job.tolerance) & (work.decrement <= 1.0)
    work.iterations = where(solved, work.steps, work.iterations)
    work.error = where(solved, error, work.error)
    work.drift = where(solved, work.stretch, work.drift)
    work.stalls = where(error < work.best, 0.0, work.stalls + 1.0)
    work.best = at_most(work.best, error)
    easy = (error < math.inf) & (work.flatness < _FLATTEST) & (work.stalls < _MAX_STALLS)
    work.going = where(going & easy & ~solved, 1.0 if work.steps < job.max_iter else 0.0, 0.0)


def step_fit(job: Job, work: Work, own: Work, unused: int, also_unused: int) -> int:
    """Judge the last sweep, and move the problems that go on."""
    size, x, numbers = job.size, work.residual, work.numbers
    work.steps += 1
    level = size / trace(x, size)
    for i in range(size):
        for j in range(i + 1):
            x[i, j] *= level
        x[i, i] -= 1.0
    if job.locates == FREE:
        # The shift is judged against the distance of the samples that pull.
        work.reach = sqrt(work.d * numbers[PULL_MASS] / numbers[PULL_SQUARE])
        for j in range(size):
            work.shift[j] /= numbers[PULL_MASS]
    square, ratio = secant(job, work)
    norm = sqrt(square)

    work.stretch = work.slope = 0.0
    if job.fixes_scale:
        call(job.solve_scale, job, work, work, 0, 0)
    fisher = (work.d + 2.0) / (work.d + 2.0 * work.slope)
    length = fisher if work.steps == 1 else where(ratio > 0.0, ratio * work.length, 1.0)
    length = where(norm > 0.5, at_most(fisher, 1.0), at_most(length, at_least(0.5 / norm, 1.0)))
    work.length, work.flatness = length, at_least(work.flatness, length)
    error = norm * work.flatness + abs(work.stretch)
    if job.refine:
        call(job.refine, job, work, work, 0, 0)
    _stop(job, work, error)

    going = work.going > 0.0
    if job.locates == FREE:
        for j in range(size):
            work.shift[j] = where(going, work.shift[j] * length, 0.0)
        add_unwhitened(work.whitener, work.shift, work.location, size)
    for i in range(size):
        for j in range(i + 1):
            x[i, j] = where(going, x[i, j] * length, 0.0)
        x[i, i] += 1.0
    if some(going):
        cholesky(x, size)
        solve_lower(x, work.whitener, size)
    return 0


def advance_fit(job: Job, work: Work, own: Work, unused: int, also_unused: int) -> int:
    """Returns whether another sweep is needed."""
    size, whitener = job.size, work.whitener
    collect(job, work, work.phase == STEP)
    if work.phase == LOCATE:
        for j in range(size):
            work.location[j] = work.shift[j]
        work.phase = START
        return 1
    if job.shrinks:
        shrink_sum(job, work)
    call(job.step_fit if work.phase == STEP else job.start_fit, job, work, work, 0, 0)
    # Rounding would lead the real form of a complex matrix away from being one.
    complete_rows(job, whitener)
    going = work.going > 0.0
    if not some(going):
        return call(job.finish_fit, job, work, work, 0, 0)
    if job.kind == TEXTURED or (job.kind == TYLER and work.steps == 0):
        work.stretch = unit_determinant(job, work)
    if job.kind != TYLER or work.steps == 0:
        scale_lower(whitener, size, where(going, exp(0.5 * work.stretch), 1.0))
    if job.matrices or job.shrinks:
        precision = work.spare
        lower_gram(precision, whitener, size)
        work.mean_precision = trace(precision, size) / size
        if job.matrices:
            set_coefficients(job, work, precision)
    return 1
