"""The adjoint's work on each tile of samples: their cotangents, and at last their gradients."""

from ..records import EMIT, FIRST_UNKNOWN, FREE, MASS, POWER, STEP, TERMS, UPPER_RIGHT, Job, Work
from .algebra import cholesky, lower_gram, multiply, set_identity, solve_lower
from .lanes import Lanes, jit, splat, where
from .memory import Grid, call, corner, transposed
from .transfer import conjugate_rows, make_hermitian, share_of, write, write_number

# The rows of ``work.terms``. All but the last come from the caller.
COTANGENT, WEIGHT, SLOPE, PULL, PULL_SLOPE, TRACE = range(TERMS["terms"])


@jit
def _plain_part(job: Job, work: Work, group: int) -> Lanes:
    """What the unknowns add to c·e. It is of the unshrunk form, so comes divided by 1 − ρ."""
    total = splat(0.0)
    for j in range(job.unknowns):
        total += work.cotangents[j] * work.unknown_terms[2 * j + 1, group]
    return job.c * total / (1.0 - work.shrinkage) if job.unknowns else total


@jit
def _tile(job: Job, work: Work, own: Work, first: int) -> Grid:
    return corner(work.samples, first, 0) if job.resident else own.samples


def add_inverse(job: Job, work: Work, own: Work, first: int, g: int) -> int:
    """Add a matrix's gradient through its log det to the rows in ``own.sum``."""
    size, c, x, packed = job.size, job.c, own.factor, corner(_tile(job, work, own, first), g, 0)
    for i in range(0, size, c):
        for j in range(i + 1):
            x[i, j] = packed[j]
        packed = corner(packed, 0, i + 1)
    conjugate_rows(job, x)
    make_hermitian(job, x)
    cholesky(x, size)
    set_identity(own.spare, size)
    solve_lower(x, own.spare, size)
    lower_gram(x, own.spare, size)
    make_hermitian(job, x)
    conjugate_rows(job, x)
    share = share_of(job, work, first + g)
    for i in range(job.p):
        for j in range(size):
            own.sum[i, j] -= where(share > 0.0, share * work.logdet_gradient * x[c * i, j], 0.0)
    return 0


@jit
def _vector_gradients(job: Job, work: Work, own: Work, first: int, count: int) -> Grid:
    size, y, stretched, amount = job.size, own.centred, own.whitened, work.shrinkage
    z = _tile(job, work, own, first)
    multiply(y, z, work.multiplier, count, size, size, 0)
    multiply(stretched, z, work.gram, count if job.shrinks else 0, size, size, 0)
    for g in range(count):
        w, e, v = 2.0 * own.tile_pulls[g], 2.0 * own.tile_weights[g], work.terms[PULL, first + g]
        shrunk = e - 2.0 * _plain_part(job, work, first + g)
        along = amount * (w * work.multiplier_mean + shrunk * work.mean_precision)
        w, e = w * (1.0 - amount), e * (1.0 - amount)
        for j in range(size):
            y[g, j] = w * y[g, j] + e * z[g, j] + v * work.multiplier_shift[j]
        for j in range(size if job.shrinks else 0):
            y[g, j] += along * stretched[g, j]
    multiply(own.weighted, y, transposed(work.whitener), count, size, size, UPPER_RIGHT)
    return own.weighted


@jit
def _emit(job: Job, work: Work, own: Work, first: int, count: int) -> None:
    """Write a tile's gradients, given its w in ``tile_pulls`` and its c·e in ``tile_weights``."""
    size, c, rows = job.size, job.c, job.p if job.matrices else 1
    out = own.sum if job.matrices else _vector_gradients(job, work, own, first, count)
    for g in range(min(count, job.groups - first)):
        w, e = own.tile_pulls[g], own.tile_weights[g]
        for i in range(rows if job.matrices else 0):
            for j in range(size):
                out[i, j] = w * work.residual[c * i, j] + e * work.target[c * i, j]
        if job.matrices and job.shrinks and job.unknowns:
            excess = work.shrinkage * work.mean_precision * _plain_part(job, work, first + g)
            for i in range(rows):
                out[i, c * i] -= excess
        if job.add_inverse:
            call(job.add_inverse, job, work, own, first, g)
        source = out if job.matrices else corner(out, g, 0)
        write(job, job.gradient, work.block, first + g, source, rows, size)


def weigh_adjoint(job: Job, work: Work, own: Work, first: int, count: int) -> int:
    """From a tile's a and b to its c·e. The last sweep writes the gradients, and sums nothing."""
    terms, summing = corner(work.terms, 0, first), work.phase == STEP
    for g in range(count if job.shrinks else 0):
        if not work.loaded:
            terms[TRACE, g] = own.tile_traces[g]
        rate = terms[TRACE, g] * work.multiplier_mean - own.tile_forms[g]
        own.tile_forms[g] += work.shrinkage * rate
        if summing:
            own.tallies[MASS] += terms[WEIGHT, g] * work.normalizer * rate
    for g in range(count):
        a = own.tile_forms[g] * work.normalizer
        b = own.tile_pulls[g] if job.locates else splat(0.0)
        shrunk = job.c * (terms[COTANGENT, g] + terms[SLOPE, g] * a + terms[PULL_SLOPE, g] * b)
        plain = _plain_part(job, work, first + g)
        e = own.tile_weights[g] = shrunk + plain
        own.tile_pulls[g] = e if summing else terms[WEIGHT, g] * work.normalizer
        if summing and job.shrinks:
            own.tallies[POWER] += shrunk * terms[TRACE, g]
            for j in range(job.size if job.locates and job.unknowns else 0):
                own.plain_pull[j] += plain * _tile(job, work, own, first)[g, j]
        for j in range(job.unknowns if summing else 0):
            slope = work.unknown_terms[2 * j, first + g]
            own.tallies[FIRST_UNKNOWN + j] += slope * (a + b if job.locates == FREE else a)
        if work.phase == EMIT:
            own.tile_weights[g] = where(share_of(job, work, first + g) > 0.0, e, 0.0)
            write_number(job, job.weight_gradient, work.block, first + g, a)
            write_number(job, job.pull_gradient, work.block, first + g, b)
    if work.phase == EMIT and job.gradient.address:
        _emit(job, work, own, first, count)
    return 0 if work.phase == EMIT else 1
