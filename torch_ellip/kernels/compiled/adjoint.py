"""The gradient of a fit in its samples, from the estimating equations at the solution.

It needs no family: only each sample's weight w and pull v, and their slopes in q. In the whitened
frame, with a = ⟨Λ, S⟩, b = λ·z, and e = q̄ + w′·a + v′·b the cotangent of a sample's q, it solves

    Λ + c·Σ e·S = Σ̄            λ·Σ v + 2Λ·Σ w·z + 2c·Σ e·z = μ̄

by the secant steps of the fit. A matrix's gradient is then w·Λ + c·e·I, and a vector's
2(w·Λ + c·e)·z + v·λ. Without a fixed scale, Λ is traceless and so is its equation.
"""

import math

from ..records import EMIT, LOCATE, STEP, TERMS, Job, Work
from .algebra import (
    LOWER_OUT,
    UPPER_LEFT,
    UPPER_RIGHT,
    congruence,
    dot,
    mirror,
    multiply,
    set_identity,
    solve_lower,
    trace,
)
from .lanes import at_least, at_most, jit, some, splat, sqrt, where
from .memory import corner, transposed
from .sums import collect, open_block, secant, set_coefficients
from .transfer import (
    conjugate_rows,
    over_samples,
    read,
    read_matrix,
    read_number,
    share_of,
    write,
    write_number,
)

# The rows of ``work.terms``.
_COTANGENT, _WEIGHT, _SLOPE, _PULL, _PULL_SLOPE = range(TERMS)
_LONGEST_STEP = 300.0
# A residual below the second number, that has not fallen for the first, has met rounding.
_MAX_STALLS, _ROUNDING = 8, 1e-5


@jit
def _aim(job: Job, work: Work) -> None:
    """Make the next sweep's forms a = ⟨Λ, S⟩."""
    # Matrices are read through ``factor``, and have no more use for the residual.
    size, x = job.size, work.residual if job.matrices else work.factor
    if job.matrices:
        congruence(x, transposed(work.whitener), work.multiplier, work.spare, size, UPPER_LEFT)
        set_coefficients(job, work, x)
    for i in range(0 if job.matrices else size):
        for j in range(size):
            x[i, j] = work.multiplier[i, j] * (2.0 if j < i else 1.0 if j == i else 0.0)


@jit
def _read_terms(job: Job, work: Work) -> None:
    """Also finds the equations' scales: the trace's, which heavy tails make tiny, and λ's."""
    arrays = job.form_gradient, job.weights, job.slopes, job.pulls, job.pull_slopes
    level = bend = mass = spread = splat(0.0)
    for group in range(job.padded_groups):
        present, terms = share_of(job, work, group) > 0.0, corner(work.terms, 0, group)
        q = read_number(job, job.forms, work.block, group)
        for row in range(TERMS):
            terms[row, 0] = where(present, read_number(job, arrays[row], work.block, group), 0.0)
        level, bend = level + terms[_WEIGHT, 0] * q, bend + terms[_SLOPE, 0] * q * q
        mass, spread = mass + abs(terms[_PULL, 0]), spread + abs(terms[_PULL, 0]) * q
        work.pull_mass += terms[_PULL, 0]
    level, mass = over_samples(job, level), over_samples(job, mass)
    work.normalizer, work.pull_mass = job.size / level, over_samples(job, work.pull_mass)
    work.boost = level / (level + over_samples(job, bend)) if job.fixes_scale else splat(0.0)
    work.reach, work.pull_size = sqrt(over_samples(job, spread) * mass / job.size), mass


@jit
def _step(job: Job, work: Work) -> None:
    """Step on, from the sums Σ c·e·S in ``residual`` and Σ c·e·z in ``shift``."""
    size, x, shift, multiplier = job.size, work.residual, work.shift, work.multiplier
    for i in range(size):
        for j in range(i + 1):
            x[i, j] = work.target[i, j] - multiplier[i, j] - x[i, j]
    mean, square = trace(x, size) / size, splat(0.0)
    for i in range(size):
        x[i, i] -= mean
        square += dot(corner(x, i, 0), corner(x, i, 0), i + 1)
        x[i, i] += work.boost * mean
    square += mean * mean * (size if job.fixes_scale else 0)
    for j in range(size if job.locates else 0):
        coupling = dot(corner(multiplier, j, 0), work.mean_pull, size) + shift[j]
        own = work.pull_mass * work.multiplier_shift[j]
        shift[j] = (work.target_shift[j] - own - 2.0 * coupling) / work.pull_size
        square += shift[j] * shift[j] * work.reach * work.reach
    # Until the first sweep, the forms' cotangents are missing from the right-hand side.
    first = 1 if job.form_gradient.address else 0
    ratio, error = secant(job, work)[1] * work.length, sqrt(square)
    work.length = splat(1.0)
    if work.steps > first:
        work.length = where(ratio > 0.0, at_most(ratio, _LONGEST_STEP), 1.0)
    else:
        work.target_size = at_least(work.target_size, error)
    if work.steps:
        work.stalls = where(error < work.best, 0.0, work.stalls + 1.0)
        work.best = at_most(work.best, error)
        reachable = where(work.stalls >= _MAX_STALLS, _ROUNDING, job.tolerance)
        # A NaN stops too, and reaches the gradient as it would through autograd.
        work.going = where(error > reachable * work.target_size, work.going, 0.0)
    going = work.going > 0.0
    for i in range(size):
        for j in range(i + 1):
            multiplier[i, j] += where(going, work.length * x[i, j], 0.0)
    for j in range(size if job.locates else 0):
        work.multiplier_shift[j] += where(going, work.length * shift[j], 0.0)
    mirror(multiplier, size)
    work.steps += 1
    _aim(job, work)


def begin_adjoint(job: Job, work: Work, own: Work, block: int, unused: int) -> int:
    size, inverse, target = job.size, work.factor, work.target
    open_block(job, work, block)
    work.best, work.stalls, work.target_size, work.pull_mass = math.inf, 0.0, 0.0, 0.0
    _read_terms(job, work)
    read_matrix(job, job.given_whitener, block, work.whitener)
    set_identity(inverse, size)
    solve_lower(work.whitener, inverse, size)
    read_matrix(job, job.scatter, block, target)
    for i in range(size):
        for j in range(i + 1):
            target[i, j] = target[j, i] = 0.5 * (target[i, j] + target[j, i])
            work.multiplier[i, j] = work.multiplier[j, i] = work.residual[i, j] = 0.0
        work.location[i] = work.multiplier_shift[i] = work.mean_pull[i] = 0.0
    congruence(target, transposed(inverse), target, work.spare, size, UPPER_LEFT)
    if job.given_location.address:
        read(job, job.given_location, block, 0, work.location, 1, size)
    if job.locates:
        read(job, job.location, block, 0, work.shift, 1, size)
        for j in range(size):
            work.target_shift[j] = dot(corner(transposed(inverse), j, 0), work.shift, size)
    for j in range(size):
        work.shift[j] = 0.0
    _step(job, work)
    work.phase = LOCATE if job.locates else STEP
    return 0


def advance_adjoint(job: Job, work: Work, own: Work, unused: int, also_unused: int) -> int:
    """Returns whether another sweep is needed. The report is 1 where the solve did not end."""
    size = job.size
    if work.phase == EMIT:
        write_number(job, job.report, work.block, 0, work.going)
        return 0
    collect(job, work, True)
    if work.phase == LOCATE:
        for j in range(size):
            work.mean_pull[j] = work.shift[j]
        work.phase = STEP
        return 1
    _step(job, work)
    if work.steps > job.max_iter or not some(work.going > 0.0):
        work.phase = EMIT
        if job.matrices:
            columns = transposed(work.whitener)
            multiply(work.target, columns, columns, size, size, size, LOWER_OUT | UPPER_LEFT)
            mirror(work.target, size)
            conjugate_rows(job, work.target)
            conjugate_rows(job, work.residual)
    return 1


@jit
def _emit(job: Job, work: Work, own: Work, first: int, count: int) -> None:
    """Write a tile's gradients, given its w in ``tile_pulls`` and its c·e in ``tile_weights``."""
    size, out = job.size, own.weighted
    if not job.matrices:
        z = corner(work.samples, first, 0) if job.resident else own.samples
        y = own.centred
        multiply(y, z, work.multiplier, count, size, size, 0)
        for g in range(count):
            w, e, v = own.tile_pulls[g], own.tile_weights[g], work.terms[_PULL, first + g]
            for j in range(size):
                y[g, j] = 2.0 * (w * y[g, j] + e * z[g, j]) + v * work.multiplier_shift[j]
        multiply(out, y, transposed(work.whitener), count, size, size, UPPER_RIGHT)
    rows, c = job.p if job.matrices else 1, job.c
    for g in range(min(count, job.groups - first)):
        w, e, row = own.tile_pulls[g], own.tile_weights[g], corner(out, g, 0)
        if job.matrices:
            row = own.sum
            for i in range(rows):
                for j in range(size):
                    row[i, j] = w * work.residual[c * i, j] + e * work.target[c * i, j]
        write(job, job.gradient, work.block, first + g, row, rows, size)


def weigh_adjoint(job: Job, work: Work, own: Work, first: int, count: int) -> int:
    """From a tile's a and b to its c·e. The last sweep writes the gradients, and sums nothing."""
    terms = corner(work.terms, 0, first)
    for g in range(count):
        a = own.tile_forms[g] * work.normalizer
        b = own.tile_traces[g] if job.locates else splat(0.0)
        e = job.c * (terms[_COTANGENT, g] + terms[_SLOPE, g] * a + terms[_PULL_SLOPE, g] * b)
        own.tile_weights[g] = e
        own.tile_pulls[g] = e if work.phase == STEP else terms[_WEIGHT, g] * work.normalizer
        if work.phase == EMIT:
            write_number(job, job.weight_gradient, work.block, first + g, a)
            write_number(job, job.pull_gradient, work.block, first + g, b)
    if work.phase == EMIT and job.gradient.address:
        _emit(job, work, own, first, count)
    return 0 if work.phase == EMIT else 1
