"""The families in lanes: each sample's weight, and the scale that balances them."""

import math

from .. import formulas
from ..formulas import BETA_PRIME, GAUSSIAN, HUBER, KOTZ, STUDENT, TYLER
from ..records import FREE, MASS, POWER, PULL_MASS, PULL_SQUARE, STEP, Job, Work
from .algebra import dot, log_diagonal
from .lanes import Lanes, at_least, at_most, inline, jit, some, splat, where
from .memory import corner
from .special import exp, log, log1p
from .transfer import over_samples, share_of

student, kotz, textured = jit(formulas.student), jit(formulas.kotz), jit(formulas.textured)
huber, huber_location = jit(formulas.huber), jit(formulas.huber_location)
beta_prime = jit(formulas.beta_prime)
tyler, tyler_location = jit(formulas.tyler), jit(formulas.tyler_location)

_SPACING = 0.01
_UP, _DOWN = math.exp(_SPACING), math.exp(-_SPACING)
_LONGEST_SCALE_STEP = 5.0
# After a step this short the scale is nearer than the next step in shape will leave it.
_SETTLED = 0.2
_MAX_SCALE_STEPS = 24


@inline
def weight(job: Job, work: Work, q: Lanes) -> Lanes:
    kind = job.kind
    if kind == STUDENT:
        return student(q, work.d, work.first)
    if kind == TYLER:
        return tyler(q, work.d)
    if kind == HUBER:
        return huber(q, work.d, work.first, work.second)
    if kind == KOTZ:
        return kotz(q, work.d, work.first, work.second, work.third)
    if kind == BETA_PRIME:
        return beta_prime(q, work.d, work.first, work.second)
    return splat(1.0) if kind == GAUSSIAN else textured(q, work.d, work.first)


@jit
def _weigh_pulls(job: Job, work: Work, own: Work, first: int, count: int) -> None:
    mass = square = splat(0.0)
    for g in range(count):
        share, pull = share_of(job, work, first + g), own.tile_weights[g]
        q = where(share > 0.0, work.forms[first + g], work.d)
        if job.kind == TYLER:
            pull = share * tyler_location(q, work.d)
        elif job.kind == HUBER:
            pull = share * huber_location(q, work.d, work.first)
        own.tile_pulls[g], mass, square = pull, mass + abs(pull), square + abs(pull) * q
    own.tallies[PULL_MASS] += mass
    own.tallies[PULL_SQUARE] += square


def weigh(job: Job, work: Work, own: Work, first: int, count: int) -> int:
    """From a tile's forms to its weights. The start weighs vectors alike, and matrices by size."""
    forms, weights, c = corner(work.forms, 0, first), own.tile_weights, splat(job.c)
    for g in range(count):
        forms[g], weights[g] = own.tile_forms[g] * c, share_of(job, work, first + g)
    for g in range(count if job.shrinks else 0):
        if job.refine:
            work.plain_forms[first + g] = forms[g]
        forms[g] += work.shrinkage * (own.tile_traces[g] * c * work.mean_precision - forms[g])
    if work.phase == STEP:
        for g in range(count):
            weights[g] = where(weights[g] > 0.0, weights[g] * weight(job, work, forms[g]), 0.0)
        if job.locates == FREE:
            _weigh_pulls(job, work, own, first, count)
    else:
        for g in range(count):
            if job.matrices and job.kind != GAUSSIAN:
                weights[g] = where(forms[g] > 0.0, weights[g] / forms[g], 0.0)
            own.tile_pulls[g] = weights[g]
            own.tallies[MASS] += weights[g]
    if job.shrinks:
        own.tallies[POWER] += dot(weights, own.tile_traces, count)
    return 1


@jit
def unit_determinant(job: Job, work: Work) -> Lanes:
    """The stretch that gives the scatter determinant 1."""
    return log_diagonal(work.whitener, job.size, job.c) * (-2.0 / job.p)


def solve_scale(job: Job, work: Work, own: Work, unused: int, also_unused: int) -> int:
    """Move ``stretch`` until q·exp(stretch) nearly solves mean(q·u(q)) = d, and leave that mean's
    ``slope`` in log q. Each step fits a + b·exp(λδ) through three points.
    """
    going, drift, slope = work.going > 0.0, work.stretch, splat(1.0)
    for _ in range(_MAX_SCALE_STEPS):
        stretch = exp(drift)
        low = middle = high = splat(0.0)
        for group in range(job.groups):
            share = share_of(job, work, group)
            q = where(share > 0.0, work.forms[group] * stretch, work.d)
            low += share * q * weight(job, work, q * _DOWN)
            middle += share * q * weight(job, work, q)
            high += share * q * weight(job, work, q * _UP)
        middle = over_samples(job, middle)
        gap, least = work.d - middle, 1e-14 * work.d
        gap = where(abs(gap) < 0.2 * least, 0.0, gap)
        down = at_least(middle - over_samples(job, low) * _DOWN, least)
        up = at_least(over_samples(job, high) * _UP - middle, least)
        linear, ratio = gap / up, up / down
        curved = log1p((ratio - 1.0) * linear) / log(ratio)
        step = where(abs(curved) < math.inf, curved, linear) * _SPACING
        # NaN is an overflow, so q is too large.
        step = where(step > -_LONGEST_SCALE_STEP, step, -_LONGEST_SCALE_STEP)
        drift = where(going, drift + at_most(step, _LONGEST_SCALE_STEP), drift)
        slope = where(going, (down + up) / (2 * _SPACING * work.d), slope)
        going &= abs(step) > _SETTLED
        if not some(going):
            break
    work.stretch, work.slope = drift, slope
    return 0
