"""The Hermitian eigendecomposition, a matrix to a lane: Householder's reduction, then implicit QL.

The matrix has a norm near 1. What is dropped as too small to square lies below the square of the
rounding, so the errors are LAPACK's: a few roundings of the norm. No lane depends on another: in
QL each shifts for its own first unfinished value, and restarts above each of its own zeros.
"""

import math

from ..records import TILE
from .fields import conj, real, squared
from .lanes import Lanes, inline, jit, rounding, some, sqrt, where
from .memory import Grid, corner

_SWEEPS_PER_VALUE = 30


@jit
def tridiagonalize(a: Grid, spare: Grid, bands: Grid, size: int) -> None:
    """Reduce the lower triangle by the reflections I − t·v·vᴴ, leaving each v in a row above it.

    ``bands`` gets three real rows: the diagonal, the subdiagonal, and t. ``spare`` has three rows
    too, and its last is left with the phases that make the subdiagonal real.
    """
    u = w = spare
    y, phases = corner(spare, 1, 0), corner(spare, 2, 0)
    for i in range(size):
        w[i] = 0.0
    phases[0], small = 1.0, squared(squared(rounding(bands[0])))
    for k in range(size):
        # The last update, a − u·wᴴ − w·uᴴ, is applied in the pass that forms y = a·v.
        v, u_k, w_k, total = corner(a, k, 0), conj(u[k]), conj(w[k]), 0.0 * small
        bands[0, k] = real(a[k, k]) - 2.0 * real(u[k] * w_k)
        if k == size - 1:
            break
        for i in range(k + 1, size):
            v[i] = x = a[i, k] - u[i] * w_k - w[i] * u_k
            total += squared(x)
        square = squared(v[k + 1])
        head, norm, has_phase = sqrt(square), sqrt(total), square > small * rounding(small)
        phase = v[k + 1] / where(has_phase, head, math.inf) + where(has_phase, 0.0, 1.0)
        v[k + 1], phases[k + 1] = phase * (head + norm), phases[k] * phase * -1.0
        bands[1, k] = where(total > small, norm, 0.0)
        bands[2, k] = t = where(total > small, 1.0 / (total + head * norm), 0.0)
        for i in range(k + 1, size):
            u_i, w_i, v_i, row = u[i], w[i], v[i], corner(a, i, 0)
            row[i] = diagonal = real(row[i]) - 2.0 * real(u_i * conj(w_i))
            along = v_i * diagonal
            for j in range(k + 1, i):
                row[j] = x = row[j] - u_i * conj(w[j]) - w_i * conj(u[j])
                along += x * v[j]
                y[j] += conj(x) * v_i
            y[i] = along
        total = 0.0 * small
        for i in range(k + 1, size):
            total += real(conj(v[i]) * y[i])
        total *= 0.5 * t
        for i in range(k + 1, size):
            w[i] = (y[i] - v[i] * total) * t
        u = v


@jit
def form_basis(z: Grid, a: Grid, phases: Grid, scales: Grid, size: int) -> None:
    """The rows of z become the basis in which ``tridiagonalize`` left its matrix."""
    for first in range(0, size, TILE):
        rows, stop = corner(z, first, 0), min(first + TILE, size)
        for i in range(TILE):
            for j in range(size):
                rows[i, j] = 0.0
        for i in range(first, stop):
            z[i, i] = phases[i]
        for k in range(stop - 2, -1, -1):
            v, x = corner(a, k, 0), conj(a[k, k + 1])
            p, q = rows[0, k + 1] * x, rows[1, k + 1] * x
            r, s = rows[2, k + 1] * x, rows[3, k + 1] * x
            for j in range(k + 2, size):
                x = conj(v[j])
                p, q = p + rows[0, j] * x, q + rows[1, j] * x
                r, s = r + rows[2, j] * x, s + rows[3, j] * x
            t = scales[k]
            p, q, r, s = p * t, q * t, r * t, s * t
            for j in range(k + 1, size):
                x = v[j]
                rows[0, j] -= p * x
                rows[1, j] -= q * x
                rows[2, j] -= r * x
                rows[3, j] -= s * x


@inline
def _next_sweep(d: Grid, e: Grid, first: int, last: int, squares: bool) -> tuple[int, int, Lanes]:
    """Zero the subdiagonal where it is negligible. Returns what is left, and Wilkinson's shift."""
    eps = rounding(d[0])
    top = second = coupling = eps
    low, high = last + 1, -1
    for i in range(last, first - 1, -1):
        least = eps * (abs(d[i]) + abs(d[i + 1]) + eps)
        live = abs(e[i]) > (least * least if squares else least)
        e[i], coupling = where(live, e[i], 0.0), where(live, e[i], coupling)
        top, second = where(live, d[i], top), where(live, d[i + 1], second)
        found = some(live)
        low, high = i if found else low, max(high, i if found else -1)
    g, square = 0.5 * (second - top), coupling if squares else coupling * coupling
    r = sqrt(g * g + square)
    return low, high, top - square / (g + where(g < 0.0, -r, r))


@jit
def _spoil_unfinished(d: Grid, e: Grid, first: int, last: int) -> None:
    for i in range(first, last + 1):
        d[i] = where(abs(e[i]) > 0.0, math.nan, d[i])


@jit
def find_values(d: Grid, e: Grid, size: int) -> None:
    """``diagonalize`` with no vectors, by Pal, Walker and Kahan's form, which needs no roots."""
    eps = rounding(d[0])
    tiny, one = squared(squared(eps)) * eps, 0.0 * eps + 1.0
    for i in range(size - 1):
        e[i] *= e[i]
    first, last = 0, size - 2
    for _ in range(_SWEEPS_PER_VALUE * size):
        first, last, shift = _next_sweep(d, e, first, last, True)
        if last < 0:
            return
        c, s, gamma, held = one, 0.0 * eps, d[last + 1] - shift, d[last + 1]
        p = gamma * gamma
        for i in range(last, first - 1, -1):
            b, alpha, live = e[i], d[i], e[i] > 0.0
            r, shifted = p + b, alpha - shift
            # Each turn waits for the last, so the rare cases are kept off that path.
            inverse, ratio, rare = 1.0 / r, r / p, where(live, c * b, shifted * shifted)
            new = (p * inverse) * shifted - (b * inverse) * gamma
            e[i + 1], d[i + 1] = s * r, where(live, gamma + (alpha - new), held)
            # A p too small to divide by counts as 0, and so must all that follows from it.
            usual = live & (p > tiny)
            c, s = where(usual, p * inverse, where(live, 0.0, 1.0)), where(live, b * inverse, 0.0)
            p, gamma = (
                where(usual, new * ratio * new, rare),
                where(usual, new, where(live, 0.0, shifted)),
            )
            held = where(live, shift + new, alpha)
        d[first], e[first] = held, s * p
    _spoil_unfinished(d, e, first, last)


@jit
def diagonalize(d: Grid, e: Grid, z: Grid, size: int, length: int) -> None:
    """Turn d into eigenvalues, NaN if that fails, and rotate z's real rows of this length alike."""
    eps = rounding(d[0])
    tiny, one = squared(squared(eps)) * eps, 0.0 * eps + 1.0
    first, last = 0, size - 2
    for _ in range(_SWEEPS_PER_VALUE * size):
        first, last, shift = _next_sweep(d, e, first, last, False)
        if last < 0:
            return
        g, s, c, q, chasing = d[last + 1] - shift, one, one, 0.0 * eps, one < 0.0
        for i in range(last, first - 1, -1):
            f, b, live = s * e[i], c * e[i], abs(e[i]) > 0.0
            square = f * f + g * g
            r, turns = sqrt(square), live & (square > tiny)
            e[i + 1] = where(chasing, where(turns, r, g), 0.0)
            s, c = where(turns, f / r, 0.0), where(turns, g / r, 1.0)
            below = d[i + 1] - q
            r = (d[i] - below) * s + (b + b) * c
            q = s * r
            d[i + 1], upper, lower = below + q, corner(z, i, 0), corner(z, i + 1, 0)
            for k in range(length):
                x, y = upper[k], lower[k]
                upper[k], lower[k] = c * x - s * y, s * x + c * y
            g, s, chasing = where(live, c * r - b, d[i] - shift), where(live, s, 1.0), live
        d[first], e[first] = d[first] - q, where(chasing, g, 0.0)
    _spoil_unfinished(d, e, first, last)
