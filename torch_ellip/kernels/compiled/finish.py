"""The end of a fit: write its answers, and decline those that are not plainly right."""

from ..formulas import TYLER
from ..records import LOWER_LEFT, LOWER_OUT, LOWER_RIGHT, REPORT, Job, Work
from .algebra import dot, multiply, scale_lower, set_identity, solve_lower
from .lanes import Lanes, Mask, jit, splat, where
from .memory import corner, transposed
from .special import exp
from .transfer import make_hermitian, over_samples, share_of, write, write_matrix, write_number
from .weights import unit_determinant, weight

_REPORTED = len(REPORT)
# Nearer than this to an estimated location, a sample's direction may be only rounding.
_LEAST_FORM = 1e-10


@jit
def _write_weights(job: Job, work: Work, stretch: Lanes) -> Mask:
    """Returns where no form is negative, nor so small that rounding has set its direction."""
    mean, closed = splat(0.0), work.steps == 0
    for group in range(job.groups):
        share, q = share_of(job, work, group), work.forms[group] * stretch
        own = where(share > 0.0, splat(1.0) if closed else weight(job, work, q), 0.0)
        mean += share * work.forms[group]
        write_number(job, job.weights, work.block, group, own)
        write_number(job, job.forms, work.block, group, q)
        if job.plain_forms.address:
            write_number(job, job.plain_forms, work.block, group, work.plain_forms[group] * stretch)
    least = near = splat(0.0)
    if job.locates and job.kind == TYLER:
        least = _LEAST_FORM * over_samples(job, mean)
    for group in range(job.groups):
        near += where(work.forms[group] < least, share_of(job, work, group), 0.0)
    return over_samples(job, near) <= 0.0


def finish_fit(job: Job, work: Work, own: Work, unused: int, also_unused: int) -> int:
    """Write every answer. One that the torch code might refuse gets 0 iterations: declined."""
    size, whitener, factor, scatter = job.size, work.whitener, work.factor, work.residual
    drift = work.drift if job.fixes_scale else unit_determinant(job, work)
    scale_lower(whitener, size, exp(0.5 * drift))
    plain = _write_weights(job, work, exp(drift))
    set_identity(factor, size)
    solve_lower(whitener, factor, size)
    multiply(scatter, factor, factor, size, size, size, LOWER_OUT | LOWER_LEFT | LOWER_RIGHT)
    make_hermitian(job, scatter)
    condition, columns = splat(0.0), transposed(whitener)
    for i in range(0, size, job.c):
        variance, column = scatter[i, i], corner(columns, i, i)
        condition += variance * dot(column, column, size - i)
        plain &= (variance > job.least_variance) & (variance < job.largest_variance)
    plain &= condition < job.largest_condition

    numbers, block = work.numbers, work.block
    numbers[0], numbers[1] = where(plain, work.iterations, 0.0), work.error
    numbers[2], numbers[3], numbers[4] = work.n, work.first, work.scale_variance
    numbers[5], numbers[6], numbers[7] = work.scale_coordinate, work.log_freedom, work.log_tails
    numbers[8] = work.mean_logdet
    write(job, job.report, block, 0, numbers, 1, _REPORTED if job.refine else 2)
    write(job, job.location, block, 0, work.location, 1, size)
    write_matrix(job, job.scatter, block, scatter)
    write_matrix(job, job.whitener, block, whitener)
    return 0
