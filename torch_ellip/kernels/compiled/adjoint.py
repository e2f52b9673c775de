"""The gradient of a fit in its samples, from the estimating equations at the solution.

It needs no family: only each sample's weight w and pull v, and their slopes in q. In the whitened
frame, with a = ⟨Λ, S⟩, b = λ·z, and e = q̄ + w′·a + v′·b the cotangent of a sample's q, it solves

    Λ + c·Σ e·S = Σ̄            λ·Σ v + 2Λ·Σ w·z + 2c·Σ e·z = μ̄

by the secant steps of the fit. A matrix's gradient is then w·Λ + c·e·I, and a vector's
2(w·Λ + c·e)·z + v·λ. Without a fixed scale, Λ is traceless and so is its equation.

Shrinkage is a linear map on each S. An unknown θ is a function of the unshrunk forms and of
log det Σ − mean log det S, with slopes g and l. With r = ∂w/∂θ its whole cotangent is
κ = θ̄ + Σ r·(a + b), which adds κ·g to the cotangent of each unshrunk form, and κ·l·I to Σ̄.
"""

import math

from ..records import (
    EMIT,
    FIRST_UNKNOWN,
    LOCATE,
    MASS,
    POWER,
    STEP,
    UPPER_LEFT,
    UPPER_RIGHT,
    Job,
    Work,
)
from .adjoint_weights import COTANGENT, PULL, SLOPE, TRACE, WEIGHT
from .algebra import congruence, dot, lower_gram, mirror, multiply, set_identity, solve_lower, trace
from .lanes import Lanes, at_least, at_most, jit, some, splat, sqrt, where
from .memory import Grid, corner, transposed
from .sums import collect, open_block, secant, set_coefficients, shrink_sum
from .transfer import (
    conjugate_rows,
    drain,
    is_real,
    make_hermitian,
    over_samples,
    read,
    read_matrix,
    read_number,
    share_of,
    write,
)

_LONGEST_STEP = 300.0
# A residual below the second number, that has not fallen for the first, has met rounding.
_MAX_STALLS, _ROUNDING = 8, 1e-5


@jit
def _aim(job: Job, work: Work) -> None:
    """Make the next sweep's forms a = ⟨Λ, S⟩. ``residual`` is left with Λ in the data's units."""
    size, x = job.size, work.residual
    if job.matrices or job.shrinks:
        congruence(x, transposed(work.whitener), work.multiplier, work.spare, size, UPPER_LEFT)
        work.multiplier_mean = trace(x, size) / size
    if job.matrices:
        set_coefficients(job, work, x)
    for i in range(0 if job.matrices else size):
        for j in range(size):
            work.factor[i, j] = work.multiplier[i, j] * (2.0 if j < i else 1.0 if j == i else 0.0)


@jit
def _read_terms(job: Job, work: Work) -> None:
    """Also finds the equations' scales: the trace's, which heavy tails make tiny, and λ's."""
    arrays = job.form_gradient, job.weights, job.slopes, job.pulls, job.pull_slopes
    level = bend = mass = total = spread = splat(0.0)
    for group in range(job.padded_groups):
        present, terms = share_of(job, work, group) > 0.0, corner(work.terms, 0, group)
        q = read_number(job, job.forms, work.block, group)
        for row in range(WEIGHT, TRACE):
            terms[row, 0] = where(present, read_number(job, arrays[row], work.block, group), 0.0)
        # A hidden sample still has a form, as if it were 0.
        given = read_number(job, job.form_gradient, work.block, group)
        terms[COTANGENT, 0] = where(is_real(job, group) > 0.0, given, 0.0)
        work.unit += abs(terms[COTANGENT, 0] * q)
        w, v = terms[WEIGHT, 0], terms[PULL, 0]
        level, bend = level + w * q, bend + terms[SLOPE, 0] * q * q
        mass, total, spread = mass + abs(v), total + v, spread + abs(v) * q
    level, mass = over_samples(job, level), over_samples(job, mass)
    work.normalizer, work.pull_mass = job.size / level, over_samples(job, total)
    work.boost = level / (level + over_samples(job, bend)) if job.fixes_scale else splat(0.0)
    work.reach, work.pull_size = sqrt(over_samples(job, spread) * mass / job.size), mass


@jit
def _read_unknown(job: Job, work: Work, j: int) -> None:
    """Also finds how κ follows Λ's trace, and how far it moves the samples' gradients."""
    rows, link, square, mass = corner(work.unknown_terms, 2 * j, 0), splat(0.0), 0.0, 0.0
    for group in range(job.padded_groups):
        present, w = share_of(job, work, group) > 0.0, work.terms[WEIGHT, group]
        read(job, job.unknown_terms, work.block, group, work.numbers, 1, 2 * job.unknowns)
        r, g = where(present, work.numbers[2 * j], 0.0), work.numbers[2 * j + 1]
        rows[0, group], rows[1, group] = r, where(present, g, 0.0)
        link += r * read_number(job, job.forms, work.block, group)
        square, mass = square + where(present, g * g / w, 0.0), mass + w
    work.links[j], work.cotangents[j] = over_samples(job, link) / job.c, 0.0
    work.reaches[j] = job.c * sqrt(job.p * over_samples(job, square) / over_samples(job, mass))


@jit
def _location_residual(job: Job, work: Work) -> Lanes:
    """Turn Σ c·e·z in ``shift`` into λ's step, and return the square of its size."""
    size, shift, mixed, square = job.size, work.shift, work.scales, splat(0.0)
    for j in range(size if job.shrinks else 0):
        shrunk = shift[j] - work.plain_shift[j]
        mixed[j] = work.multiplier_mean * work.mean_pull[j] + work.mean_precision * shrunk
    for j in range(size):
        coupling = dot(corner(work.multiplier, j, 0), work.mean_pull, size) + shift[j]
        if job.shrinks:
            coupling += work.shrinkage * (dot(corner(work.gram, j, 0), mixed, size) - coupling)
        own = work.pull_mass * work.multiplier_shift[j]
        shift[j] = (work.target_shift[j] - own - 2.0 * coupling) / work.pull_size
        square += (shift[j] * work.reach) * (shift[j] * work.reach)
    return square


@jit
def _step(job: Job, work: Work) -> None:
    """Step on, from the sums Σ c·e·S in ``residual`` and Σ c·e·z in ``shift``."""
    size, x, shift, multiplier = job.size, work.residual, work.shift, work.multiplier
    for i in range(size):
        for j in range(i + 1):
            x[i, j] = work.target[i, j] - multiplier[i, j] - x[i, j]
        x[i, i] += work.logdet_gradient
    mean, square = trace(x, size) / size, splat(0.0)
    rise = work.boost * mean
    for j in range(job.unknowns):
        # The unknowns do not feel the scale, so κ follows the trace and never leads it.
        through = work.numbers[FIRST_UNKNOWN + j] + work.links[j] * rise
        work.changes[j] = work.given[1 + 2 * j] + through - work.cotangents[j]
        square += (work.changes[j] * work.reaches[j]) * (work.changes[j] * work.reaches[j])
    for i in range(size):
        x[i, i] -= mean
        for j in range(0 if i % job.c else i + 1):
            square += (x[i, j] * work.unit) * (x[i, j] * work.unit)
        x[i, i] += rise
    square += (mean * work.unit) * (mean * work.unit) * (size if job.fixes_scale else 0)
    if job.locates:
        square += _location_residual(job, work)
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
    work.logdet_gradient = 0.0
    for j in range(job.unknowns):
        work.cotangents[j] += where(going, work.length * work.changes[j], 0.0)
        work.logdet_gradient += work.cotangents[j] * work.given[2 + 2 * j]
    make_hermitian(job, multiplier)
    work.steps += 1
    _aim(job, work)


def begin_adjoint(job: Job, work: Work, own: Work, block: int, unused: int) -> int:
    size, inverse, target, numbers = job.size, work.factor, work.target, work.numbers
    open_block(job, work, block)
    work.best, work.stalls, work.target_size, work.logdet_gradient = math.inf, 0.0, 0.0, 0.0
    read(job, job.parameters, block, 0, work.given, 1, 1 + 2 * job.unknowns)
    work.shrinkage = work.given[0]
    work.unit = work.multiplier_mean = work.mean_precision = 0.0
    _read_terms(job, work)
    for j in range(job.unknowns):
        _read_unknown(job, work, j)
    numbers[FIRST_UNKNOWN] = numbers[FIRST_UNKNOWN + 1] = 0.0
    read_matrix(job, job.given_whitener, block, work.whitener)
    set_identity(inverse, size)
    solve_lower(work.whitener, inverse, size)
    if job.shrinks:
        columns = transposed(inverse)
        multiply(work.gram, columns, columns, size, size, size, UPPER_LEFT | UPPER_RIGHT)
        for i in range(size):
            row = corner(work.whitener, i, 0)
            work.mean_precision += dot(row, row, size) / size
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
    # Residuals are measured in this unit, or their squares could overflow.
    total = over_samples(job, work.unit)
    for j in range(job.unknowns):
        total += abs(work.given[1 + 2 * j])
    for i in range(size):
        work.shift[i] = work.plain_shift[i] = 0.0
        if job.locates:
            total += abs(work.target_shift[i])
        for j in range(i + 1):
            total += abs(target[i, j])
    work.unit = where(total > 1e-300, 1.0 / total, 1.0)
    work.reach *= work.unit
    for j in range(job.unknowns):
        work.reaches[j] *= work.unit
    _step(job, work)
    work.phase = LOCATE if job.locates else STEP
    return 0


@jit
def _as_gradient(job: Job, work: Work, x: Grid, mean: Lanes) -> None:
    """Shrink a matrix in the data's units, and lay out its even rows for writing."""
    for i in range(job.size if job.shrinks else 0):
        for j in range(job.size):
            x[i, j] *= 1.0 - work.shrinkage
        x[i, i] += work.shrinkage * mean
    conjugate_rows(job, x)


def advance_adjoint(job: Job, work: Work, own: Work, unused: int, also_unused: int) -> int:
    """Returns whether another sweep is needed."""
    size, numbers = job.size, work.numbers
    if work.phase == EMIT:
        numbers[0], numbers[1] = work.going, work.shrinkage_gradient
        numbers[2], numbers[3] = work.cotangents[0], work.cotangents[1]
        write(job, job.report, work.block, 0, numbers, 1, 2 + job.unknowns)
        return 0
    collect(job, work, True)
    if work.phase == LOCATE:
        for j in range(size):
            work.mean_pull[j] = work.shift[j]
        work.phase = STEP
        return 1
    if job.shrinks:
        drain(job, work.plain_pull, work.plain_shift, size if job.locates else 0)
        plain = job.p * work.logdet_gradient / (1.0 - work.shrinkage) if job.unknowns else 0.0
        through_forms = work.mean_precision * numbers[POWER] - trace(work.residual, size) / job.c
        work.shrinkage_gradient = numbers[MASS] + through_forms + plain
        shrink_sum(job, work)
    _step(job, work)
    if work.steps > job.max_iter or not some(work.going > 0.0):
        work.phase = EMIT
        if job.matrices:
            lower_gram(work.target, work.whitener, size)
            mirror(work.target, size)
            _as_gradient(job, work, work.target, work.mean_precision)
            _as_gradient(job, work, work.residual, work.multiplier_mean)
    return 1
