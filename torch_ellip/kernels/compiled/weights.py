"""The families in lanes: each sample's weight, and the scale that balances them."""

import math

from .. import formulas
from ..formulas import GAUSSIAN, HUBER, KOTZ, STUDENT, TYLER
from ..records import FREE, MASS, POWER, PULL_MASS, PULL_SQUARE, STEP, Job, Work
from .algebra import log_diagonal
from .lanes import Lanes, at_least, at_most, jit, some, splat, where
from .special import exp, log, log1p
from .transfer import over_samples, share_of

student, kotz, textured = jit(formulas.student), jit(formulas.kotz), jit(formulas.textured)
huber, huber_location = jit(formulas.huber), jit(formulas.huber_location)
tyler, tyler_location = jit(formulas.tyler), jit(formulas.tyler_location)

_SPACING = 0.01
_UP, _DOWN = math.exp(_SPACING), math.exp(-_SPACING)
_LONGEST_SCALE_STEP = 5.0
# After a step this short the scale is nearer than the next step in shape will leave it.
_SETTLED = 0.2
_MAX_SCALE_STEPS = 24


@jit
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
    return splat(1.0) if kind == GAUSSIAN else textured(q, work.d, work.first)


def weigh(job: Job, work: Work, own: Work, first: int, count: int) -> int:
    """From a tile's forms to its weights. The start weighs vectors alike, and matrices by size."""
    trimmed = job.matrices and job.kind != GAUSSIAN
    mass = power = pull_mass = pull_square = splat(0.0)
    for g in range(count):
        share, q = share_of(job, work, first + g), own.tile_forms[g] * job.c
        if job.shrinks:
            if job.refine:
                work.plain_forms[first + g] = q
            q += work.shrinkage * (own.tile_traces[g] * job.c * work.mean_precision - q)
        work.forms[first + g] = q
        q = where(share > 0.0, q, work.d)
        if work.phase < STEP:
            pull = scaled = where(q > 0.0, share / q, 0.0) if trimmed else share
        else:
            pull = scaled = share * weight(job, work, q)
        if job.locates == FREE and work.phase == STEP:
            if job.kind == TYLER:
                pull = share * tyler_location(q, work.d)
            elif job.kind == HUBER:
                pull = share * huber_location(q, work.d, work.first)
            pull_mass, pull_square = pull_mass + abs(pull), pull_square + abs(pull) * q
        own.tile_weights[g], own.tile_pulls[g] = scaled, pull
        mass += scaled
        if job.shrinks:
            power += scaled * own.tile_traces[g]
    own.tallies[MASS] += mass
    own.tallies[POWER] += power
    own.tallies[PULL_MASS] += pull_mass
    own.tallies[PULL_SQUARE] += pull_square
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
