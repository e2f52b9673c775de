"""Products and triangular factors, one matrix to a lane. The factors may be complex.

A triangular matrix holds true zeros in its other triangle. The padding of a grid may hold anything.
"""

from ..records import (
    ADD,
    LOWER_LEFT,
    LOWER_OUT,
    LOWER_RIGHT,
    SUBTRACT,
    TILE,
    UPPER_LEFT,
    UPPER_RIGHT,
)
from .fields import conj, real
from .lanes import Lanes, Mask, inline, jit, splat, sqrt
from .memory import Grid, corner, tile_inner, tile_product, transposed
from .special import log


@jit
def multiply(
    out: Grid, left: Grid, right: Grid, rows: int, columns: int, depth: int, form: int
) -> None:
    """out = left·rightᵀ."""
    for i in range(0, rows, TILE):
        for j in range(0, min(columns, i + 1) if form & LOWER_OUT else columns, TILE):
            low = max(i if form & UPPER_LEFT else 0, j if form & UPPER_RIGHT else 0)
            high = min(depth, i + TILE) if form & LOWER_LEFT else depth
            high = min(high, j + TILE) if form & LOWER_RIGHT else high
            sign = 1 if form & ADD else -1 if form & SUBTRACT else 0
            tile_product(
                corner(out, i, j), corner(left, i, low), corner(right, j, low), high - low, sign
            )


@jit
def lower_gram(out: Grid, factor: Grid, size: int) -> None:
    """The lower triangle of factorᵀ·factor, for a lower triangular factor."""
    columns = transposed(factor)
    multiply(out, columns, columns, size, size, size, LOWER_OUT | UPPER_LEFT)


@jit
def mirror(x: Grid, size: int) -> None:
    """Copy the lower triangle to the upper."""
    for i in range(size):
        for j in range(i):
            x[j, i] = x[i, j]


@jit
def congruence(out: Grid, factor: Grid, x: Grid, spare: Grid, size: int, shape: int) -> None:
    """out = factor·x·factorᵀ for a symmetric x. ``shape`` is LOWER_LEFT or UPPER_LEFT."""
    lower = shape == LOWER_LEFT
    multiply(spare, factor, x, size, size, size, shape | (LOWER_OUT if lower else 0))
    form = LOWER_OUT | (LOWER_RIGHT if lower else UPPER_RIGHT)
    multiply(out, spare, factor, size, size, size, form)
    mirror(out, size)


@jit
def set_identity(x: Grid, size: int) -> None:
    for i in range(size):
        for j in range(size):
            x[i, j] = 0.0
        x[i, i] = 1.0


@jit
def scale_lower(x: Grid, size: int, factor: Lanes) -> None:
    for i in range(size):
        for j in range(i + 1):
            x[i, j] *= factor


@inline
def trace(x: Grid, size: int) -> Lanes:
    total = splat(0.0)
    for i in range(size):
        total += x[i, i]
    return total


@inline
def dot(x: Grid, y: Grid, count: int) -> Lanes:
    """Of two rows."""
    total = splat(0.0)
    for j in range(count):
        total += x[j] * y[j]
    return total


@jit
def log_diagonal(x: Grid, size: int, step: int) -> Lanes:
    """The sum of the logarithms of every ``step``-th diagonal entry."""
    total = splat(0.0)
    for i in range(0, size, step):
        total += log(x[i, i])
    return total


@jit
def cholesky(x: Grid, size: int) -> Mask:
    """Factorize the lower triangle in place, leaving rubbish above it. Returns where that works."""
    pivot = real(x[0, 0])
    for first in range(0, size, TILE):
        panel = corner(x, first, 0)
        for i in range(first, size if first else 0, TILE):
            tile_inner(corner(x, i, first), corner(x, i, 0), panel, first, -1)
        stop = min(first + TILE, size)
        for j in range(first, stop):
            pivot = real(x[j, j])
            x[j, j] = root = sqrt(pivot)
            inverse = 1.0 / root
            for i in range(j + 1, size):
                x[i, j] *= inverse
            for k in range(j + 1, stop):
                entry = conj(x[k, j])
                for i in range(k, size):
                    x[i, k] -= x[i, j] * entry
    # A failure turns every later pivot into NaN or minus infinity.
    return pivot > 0.0


@jit
def solve_lower(factor: Grid, x: Grid, size: int) -> None:
    """x = factor⁻¹·x for a lower triangular x. Only the lower triangle of ``factor`` is read."""
    for first in range(0, size, TILE):
        for j in range(0, first, TILE):
            above = transposed(corner(x, j, j))
            tile_product(corner(x, first, j), corner(factor, first, j), above, first - j, -1)
        for i in range(first, min(first + TILE, size)):
            for k in range(first, i):
                entry = factor[i, k]
                for j in range(k + 1):
                    x[i, j] -= entry * x[k, j]
            inverse = 1.0 / real(factor[i, i])
            for j in range(i + 1):
                x[i, j] *= inverse


@jit
def add_unwhitened(whitener: Grid, shift: Grid, location: Grid, size: int) -> None:
    """location += whitener⁻¹·shift. ``shift`` is overwritten."""
    for i in range(size):
        shift[i] = (shift[i] - dot(corner(whitener, i, 0), shift, i)) / whitener[i, i]
        location[i] += shift[i]
