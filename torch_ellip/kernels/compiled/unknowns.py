"""Newton's method on Student's likelihood, given the forms: for the scale, n and ν together.

With a = ν/2, b = d/2, x = q/ν and s the log of a stretch of the forms, a sample's log-density is

    b·s − (a + b)·log(1 + x) + log Γ(a + b) − log Γ(a) − b·log a
    + b·(log(c/2) + log det(Σ⁻¹S)/p) − Σᵢ log Γ(b/p − c·i/2)

The coordinates are the torch code's: y = log(n − p + 1), t = log(1 + d/ν), and a scale that
follows d. The Gaussian is the case of an enormous ν.
"""

import math

from ..records import FREE, Job, Work
from .algebra import log_diagonal
from .lanes import Lanes, at_least, at_most, jit, some, splat, sqrt, where
from .memory import Grid
from .special import exp, log, log1p, polygamma_remainders
from .transfer import over_samples, share_of

_STEPS = 4
# Steps go on while they gain more than the next sweep will change.
_SETTLED = 0.05


@jit
def _log_moments(job: Job, work: Work, forms: Grid) -> tuple[Lanes, Lanes]:
    """The mean and the variance of log q."""
    mean = square = splat(0.0)
    for group in range(job.groups):
        share = share_of(job, work, group)
        value = where(share > 0.0, log(forms[group]), 0.0)
        mean, square = mean + share * value, square + share * value * value
    mean = over_samples(job, mean)
    return mean, over_samples(job, square) - mean * mean


@jit
def _move_to(job: Job, work: Work, y: Lanes, t: Lanes) -> Lanes:
    """Returns the change of log d."""
    before = work.d
    work.log_freedom, work.log_tails = y, t
    if job.estimates_n:
        work.n = exp(y) + (job.p - 1)
        work.d = work.n * job.size
    if job.estimates_nu:
        # exp(t) − 1, with its digits at a small t.
        rounded = exp(t)
        work.first = work.d * log(rounded) / ((rounded - 1.0) * t)
    return log(work.d / before)


@jit
def _newton(
    job: Job, work: Work, forms: Grid, s: Lanes, gap: Lanes, highest: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """The steps in s, y and t, their length in the likelihood, and the variance of the scale."""
    a, b, stretch = 0.5 * work.first, 0.5 * work.d, exp(s) / work.first
    logs = rate = bend = splat(0.0)
    for group in range(job.groups):
        share = share_of(job, work, group)
        x = where(share > 0.0, forms[group] * stretch, 1.0)
        inverse = 1.0 / (1.0 + x)
        part = share * x * inverse
        logs, rate, bend = logs + share * log1p(x), rate + part, bend + part * inverse
    logs, rate, bend = over_samples(job, logs), over_samples(job, rate), over_samples(job, bend)
    both, ratio = a + b, b / a
    digamma, trigamma = polygamma_remainders(both)
    digamma += log1p(ratio) - logs

    # Slopes g and curvatures h, at first in (s, a, b). Derivatives in a are times its powers.
    g_s, h_ss = b - both * rate, both * bend
    g_a = h_aa = h_sa = h_ab = g_b = h_bb = h_sb = a_t = b_y = splat(0.0)
    if job.estimates_nu:
        own_digamma, own_trigamma = polygamma_remainders(a)
        g_a = a * (digamma - own_digamma) - g_s
        h_aa = h_ss + (b - a) * rate - b * b / both - a * a * (trigamma - own_trigamma)
        h_sa, h_ab, a_t = a * rate - h_ss, b / both - rate - a * trigamma, -both / b
    if job.estimates_n:
        g_b, h_bb, h_sb = s + gap + digamma, -trigamma - 1.0 / both, rate - 1.0
        for i in range(job.p):
            shape = 0.5 * job.c * (work.n - i)
            first, second = polygamma_remainders(shape)
            g_b -= (first + log(shape * (2 / job.c))) / job.p
            h_bb += (second + 1.0 / shape) / (job.p * job.p)
        b_y = 0.5 * job.size * exp(work.log_freedom)
    # y moves s and log a as it moves log b.
    follow = b_y / b
    g_y = follow * (g_s + g_a) + b_y * g_b
    h_sy = follow * (h_ss + h_sa) + b_y * h_sb
    h_ay = follow * (h_sa + h_aa) + b_y * h_ab
    h_yy = follow * (h_sy + h_ay + b_y * (h_sb + h_ab) + follow * g_s) + b_y * b_y * h_bb - g_y
    g_t, h_st, h_yt = g_a * a_t, h_sa * a_t, (h_ay - follow * g_a) * a_t
    h_tt = h_aa * a_t * a_t + g_t * (1.0 + 2.0 / ratio)

    # Eliminate s and then y, so that t meets its bounds with the others free to follow.
    s_y, s_t = h_sy / h_ss, h_st / h_ss
    g_y, g_t, h_yt = g_y - s_y * g_s, g_t - s_t * g_s, h_yt - s_y * h_st
    h_yy = abs(h_yy - s_y * h_sy) if job.estimates_n else splat(1.0)
    y_t = h_yt / h_yy
    g_t -= y_t * g_y
    h_tt = abs(h_tt - s_t * h_st - y_t * h_yt) if job.estimates_nu else splat(1.0)
    t, wanted = work.log_tails, at_most(at_least(g_t / h_tt, -1.0), 1.0)
    reached = at_most(at_least(t + wanted, job.least_tails), highest)
    step_t = reached - t
    step_y = at_most(at_least(g_y / h_yy - y_t * step_t, -1.0), 1.0)
    step_s = at_most(at_least(g_s / h_ss - s_y * step_y - s_t * step_t, -1.0), 1.0)
    decrement = sqrt(g_s * g_s / h_ss + g_y * g_y / h_yy + step_t * step_t * h_tt)
    along_y = follow - s_y
    along_t = where((reached > job.least_tails) & (reached < highest), s_t + y_t * along_y, 0.0)
    variance = 1.0 / h_ss + along_y * along_y / h_yy + along_t * along_t / h_tt
    return step_s, step_y, step_t, decrement, variance


def refine(job: Job, work: Work, own: Work, unused: int, also_unused: int) -> int:
    """Improve the unknowns. The frame's ``stretch`` follows them."""
    forms, drift = work.plain_forms if job.shrinks else work.forms, work.stretch
    gap = (work.mean_logdet + 2.0 * log_diagonal(work.whitener, job.size, job.c)) / job.p
    highest = splat(job.most_tails)
    if job.locates == FREE:
        # Beyond this a free location collapses onto the heaviest sample.
        highest = at_most(highest, at_least(-log(1.5 * work.largest_share), 0.1))
    if work.steps == 1:
        # Match moments: the shapes scatter by their dimension over c·n, and the sizes by 2/d.
        mean, spread = _log_moments(job, work, forms)
        y, freedom = splat(0.0), job.p + job.c * job.p * (job.p - 1) / 2 - 1
        if job.estimates_n:
            excess = at_least(job.size * (mean - math.log(job.size) - gap), 1e-6)
            y = log(at_least(freedom / excess - (job.p - 1) / 2, 0.5))
        drift += _move_to(job, work, y, splat(1.0))
        gaussian = polygamma_remainders(0.5 * work.d)[1] + 2.0 / work.d
        _move_to(job, work, y, at_most(log(at_least(spread / gaussian, 1.01)), highest))
        # Shrunk samples have one scale, and the likelihood of the plain ones another.
        work.offset = log(work.d) - mean - drift if job.shrinks else splat(0.0)

    going, work.decrement = work.going > 0.0, 0.0
    for _ in range(_STEPS):
        s, y, t, decrement, variance = _newton(job, work, forms, drift + work.offset, gap, highest)
        y, t = work.log_freedom + where(going, y, 0.0), work.log_tails + where(going, t, 0.0)
        drift += _move_to(job, work, y, t)
        if job.shrinks:
            work.offset += where(going, s, 0.0)
        else:
            drift += where(going, s, 0.0)
        # The likelihood's rounding grows with d.
        tolerance = at_least(1e-11 * work.d, 10.0 * job.tolerance)
        work.decrement = at_least(work.decrement, where(going, decrement / tolerance, 0.0))
        work.scale_variance = where(going, variance, work.scale_variance)
        going &= decrement > _SETTLED
        if not some(going):
            break
    if job.forms.address:
        stretch = drift + work.offset + _log_moments(job, work, forms)[0]
        work.scale_coordinate = where(
            work.going > 0.0, log(work.d) - stretch, work.scale_coordinate
        )
    work.stretch = drift
    return 0
