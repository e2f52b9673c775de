"""Vectors as samples. A tile has a row for each group, and a column for each real coordinate."""

from ..records import ADD, FREE, LOCATE, LOWER_OUT, LOWER_RIGHT, STEP, TILE, Job, Work
from .algebra import dot, multiply
from .lanes import jit, splat, where
from .memory import Grid, call, corner, transposed
from .transfer import read, share_of


@jit
def _row_products(x: Grid, y: Grid, into: Grid, count: int, size: int) -> None:
    for g in range(0, count, TILE):
        a = b = c = d = splat(0.0)
        for j in range(size):
            a, b = a + x[g, j] * y[g, j], b + x[g + 1, j] * y[g + 1, j]
            c, d = c + x[g + 2, j] * y[g + 2, j], d + x[g + 3, j] * y[g + 3, j]
        into[g], into[g + 1], into[g + 2], into[g + 3] = a, b, c, d


@jit
def _whitened(job: Job, work: Work, own: Work, first: int, count: int) -> Grid:
    """A tile about the location and, once there is a whitener, whitened."""
    size, kept = job.size, job.resident and work.loaded
    tile = corner(work.samples, first, 0) if job.resident else own.samples
    if kept and job.adjoint:
        return tile
    for g in range(0 if kept else count):
        read(job, job.data, work.block, first + g, corner(tile, g, 0), 1, size)
        for j in range(size if job.sample_weight.address else 0):
            tile[g, j] = where(share_of(job, work, first + g) > 0.0, tile[g, j], 0.0)
    centred = tile
    if job.locates or job.given_location.address or job.adjoint:
        centred, location = own.centred, work.location
        for g in range(count):
            for j in range(size):
                centred[g, j] = tile[g, j] - location[j]
    if job.shrinks:
        _row_products(centred, centred, own.tile_traces, count, size)
    if work.phase < STEP and not job.adjoint:
        return centred
    # The adjoint's frame stays still, so it keeps the samples whitened.
    whitened = tile if job.adjoint else own.whitened
    multiply(whitened, centred, work.whitener, count, size, size, LOWER_RIGHT)
    return whitened


def sweep_vectors(job: Job, work: Work, own: Work, start: int, stop: int) -> int:
    """For the groups from ``start`` to ``stop``: their forms, their weights, and the sums."""
    size, weighted = job.size, own.weighted
    pulled = job.locates == FREE or work.phase == LOCATE or (job.locates and job.adjoint)
    for first in range(start, stop, job.tile):
        count = min(job.tile, stop - first)
        tile = other = _whitened(job, work, own, first, count)
        if job.adjoint:
            other = own.whitened
            multiply(other, tile, work.factor, count, size, size, LOWER_RIGHT)
            for g in range(count if pulled else 0):
                own.tile_pulls[g] = dot(corner(tile, g, 0), work.multiplier_shift, size)
        _row_products(tile, other, own.tile_forms, count, size)
        if not call(job.weigh, job, work, own, first, count):
            continue
        columns = transposed(tile)
        for j in range(size if pulled else 0):
            own.pull[j] += dot(corner(columns, j, 0), own.tile_pulls, count)
        if work.phase != LOCATE:
            for g in range(count):
                weight = own.tile_weights[g]
                for j in range(size):
                    weighted[g, j] = weight * tile[g, j]
            multiply(own.sum, transposed(weighted), columns, size, size, count, LOWER_OUT | ADD)
    return 0
