"""The steps that programs are made of, and the loop that takes a block of matrices through them.

Each is compiled on its first use in each precision. ``program`` says what their fields hold.
"""

import ctypes
import math

from ..records import (
    ABSOLUTE,
    ADD,
    BELOW,
    EXP,
    HALF_GAP,
    LANE_BYTES,
    LOG,
    MAXIMUM,
    MEAN_OF,
    MINIMUM,
    MINUS,
    MULTIPLY_ADD,
    NOT_ABOVE,
    OVER,
    PLUS,
    RAISED,
    SELECT,
    SUBTRACT,
    TIMES,
    WIDTH,
    Run,
    Step,
)
from . import special
from .algebra import cholesky, multiply, set_identity, solve_lower
from .arena import (
    address_of,
    complex_rows,
    double_arena,
    number,
    read_square,
    real_rows,
    set_half,
    single_arena,
    step_at,
    view,
    widened,
    width,
    word,
    write_square,
)
from .eigen import diagonalize, find_values, form_basis, tridiagonalize
from .fields import from_parts, real
from .lanes import Lanes, binade, inline, jit, some, sqrt, where
from .memory import Grid, call, claim, corner, prefetch

_NEXT_TASK, _NEXT_SLOT, _DECLINED = Run.next_task.offset, Run.next_slot.offset, Run.declined.offset
_ADDRESSES, _STEP_BYTES = Run.addresses.offset, ctypes.sizeof(Step)
_SHORT_STREAM = 1024


@jit
def _drive(run: Run, arena: Grid) -> None:
    first = run.steps
    while True:
        start = run.start + run.grain * claim(run, _NEXT_TASK)
        if start >= run.stop:
            break
        for block in range(start, min(start + run.grain, run.stop)):
            for address in range(first, run.end, _STEP_BYTES):
                step = step_at(address)
                call(step.piece, run, step, arena, block)
            first = run.repeated


def drive_doubles(run: Run) -> None:
    slot = claim(run, _NEXT_SLOT)
    if slot < run.slots:
        _drive(run, double_arena(run.arenas + slot * run.arena_bytes))


def drive_singles(run: Run) -> None:
    slot = claim(run, _NEXT_SLOT)
    if slot < run.slots:
        _drive(run, single_arena(run.arenas + slot * run.arena_bytes))


@inline
def _place(run: Run, array: int, lanes: int, block: int) -> tuple[int, int, int]:
    """The first lane's address, the step to the next lane's, and the last lane that is real."""
    outer = block // run.blocks_to_a_row if block >= run.blocks_to_a_row else 0
    inner, stride = (block - outer * run.blocks_to_a_row) * lanes, word(run.strides, 2 * array + 1)
    address = word(address_of(run) + _ADDRESSES, array) + outer * word(run.strides, 2 * array)
    return address + inner * stride, stride, min(run.inner - inner, lanes) - 1


def load(run: Run, step: Step, arena: Grid, block: int) -> int:
    lanes = width(arena)
    address, stride, last = _place(run, step.option, lanes, block)
    for k in range(0, step.depth, lanes):
        # The hardware does not foresee many short streams, so each asks for its next block.
        for half in range(0, lanes if step.depth <= _SHORT_STREAM else 0, WIDTH):
            prefetch(address + (lanes + half) * stride, stride)
        read_square(arena, address, stride, last, step.table + 8 * k, step.depth - k)
        address += LANE_BYTES
    return 0


def store(run: Run, step: Step, arena: Grid, block: int) -> int:
    """A store with a ``form`` is of the flags of declined matrices, which start as zeros."""
    if step.form:
        if not some(view(arena, step.a)[0] > 0.0):
            return 0
        claim(run, _DECLINED)
    lanes = width(arena)
    address, stride, last = _place(run, step.option, lanes, block)
    for k in range(0, step.depth, lanes):
        write_square(arena, address, stride, last, step.table + 8 * k, step.depth - k)
        address += LANE_BYTES
    return 0


def constant(run: Run, step: Step, arena: Grid, block: int) -> int:
    out = real_rows(arena, step.out)
    for j in range(step.columns):
        out[j] = number(step.table, j)
    return 0


@inline
def _maximum(x: Lanes, y: Lanes) -> Lanes:
    return where((x > y) | ~(x <= x), x, y)


@inline
def _minimum(x: Lanes, y: Lanes) -> Lanes:
    return where((x < y) | ~(x <= x), x, y)


def arithmetic(run: Run, step: Step, arena: Grid, block: int) -> int:
    out, a = real_rows(arena, step.out), view(arena, step.a)
    b, c, form, columns = view(arena, step.b), view(arena, step.c), step.form, step.columns
    for _ in range(step.rows):
        if form == PLUS:
            for j in range(columns):
                out[j] = a[j] + b[j]
        elif form == MINUS:
            for j in range(columns):
                out[j] = a[j] - b[j]
        elif form == TIMES:
            for j in range(columns):
                out[j] = a[j] * b[j]
        elif form == OVER:
            for j in range(columns):
                out[j] = a[j] / b[j]
        elif form == MEAN_OF:
            for j in range(columns):
                out[j] = 0.5 * (a[j] + b[j])
        elif form == HALF_GAP:
            for j in range(columns):
                out[j] = 0.5 * (a[j] - b[j])
        elif form == MAXIMUM:
            for j in range(columns):
                out[j] = _maximum(a[j], b[j])
        elif form == MINIMUM:
            for j in range(columns):
                out[j] = _minimum(a[j], b[j])
        elif form == BELOW:
            for j in range(columns):
                out[j] = where(a[j] < b[j], 1.0, 0.0)
        elif form == NOT_ABOVE:
            for j in range(columns):
                out[j] = where(a[j] <= b[j], 1.0, 0.0)
        elif form == SELECT:
            for j in range(columns):
                out[j] = where(a[j] > 0.0, b[j], c[j])
        elif form == MULTIPLY_ADD:
            for j in range(columns):
                out[j] = a[j] * b[j] + c[j]
        elif form == ABSOLUTE:
            for j in range(columns):
                out[j] = abs(a[j])
        else:
            for j in range(columns):
                out[j] = sqrt(a[j])
        out, a, b, c = corner(out, 1, 0), corner(a, 1, 0), corner(b, 1, 0), corner(c, 1, 0)
    return 0


def transcendental(run: Run, step: Step, arena: Grid, block: int) -> int:
    """Always in double precision."""
    out, a, b, form = view(arena, step.out), view(arena, step.a), view(arena, step.b), step.form
    for i in range(step.rows):
        for j in range(step.columns):
            first, second = a[i, j], b[i, j]
            for half in range(width(arena) // WIDTH):
                x = widened(first, half)
                if form == LOG or form == RAISED:  # noqa: SIM109
                    x = special.any_log(x)
                if form == RAISED:
                    x *= widened(second, half)
                if form != LOG:
                    x = special.exp(x) if form == EXP or form == RAISED else special.expm1(x)  # noqa: SIM109
                set_half(out, i, j, half, x)
    return 0


def reduce(run: Run, step: Step, arena: Grid, block: int) -> int:
    """Each of a's rows to one number."""
    out, a, form, depth = real_rows(arena, step.out), view(arena, step.a), step.form, step.depth
    for i in range(step.columns):
        x = a[i, 0]
        if form == PLUS:
            for j in range(1, depth):
                x += a[i, j]
        elif form == MAXIMUM:
            for j in range(1, depth):
                x = _maximum(x, a[i, j])
        else:
            for j in range(1, depth):
                x = _minimum(x, a[i, j])
        out[i] = x
    return 0


def gather(run: Run, step: Step, arena: Grid, block: int) -> int:
    out = real_rows(arena, step.out)
    for i in range(step.rows):
        for j in range(step.columns):
            out[i, j] = arena[word(step.table, i * step.columns + j)]
    return 0


def product(run: Run, step: Step, arena: Grid, block: int) -> int:
    """a·bᵀ, and c·dᵀ too under ADD or SUBTRACT. An ``option`` mirrors it, with that sign."""
    out, left, right = real_rows(arena, step.out), view(arena, step.a), view(arena, step.b)
    form = step.form & ~(ADD | SUBTRACT)
    for _ in range(1 if form == step.form else 2):
        multiply(out, left, right, step.rows, step.columns, step.depth, form)
        left, right, form = view(arena, step.c), view(arena, step.d), step.form
    for i in range(step.rows if step.option else 0):
        for j in range(i):
            out[j, i] = out[i, j] * step.option
        if step.option < 0:
            out[i, i] = 0.0
    return 0


@inline
def _copy_real(into: Grid, step: Step, arena: Grid, size: int, factor: Lanes) -> None:
    """The lower triangle of a, times ``factor``."""
    a = view(arena, step.a)
    for i in range(size):
        for j in range(i + 1):
            into[i, j] = a[i, j] * factor


@inline
def _copy_complex(into: Grid, step: Step, arena: Grid, size: int, factor: Lanes) -> None:
    a, b = view(arena, step.a), view(arena, step.b)
    for i in range(size):
        for j in range(i + 1):
            into[i, j] = from_parts(a[i, j], b[i, j]) * factor


@jit
def _factorize(x: Grid, size: int) -> None:
    sound, last = cholesky(x, size), size - 1
    x[last, last] = where(sound, real(x[last, last]), math.nan)
    for i in range(size):
        for j in range(i + 1, size):
            x[i, j] = 0.0


def factorize_real(run: Run, step: Step, arena: Grid, block: int) -> int:
    _copy_real(real_rows(arena, step.out), step, arena, step.depth, 1.0)
    _factorize(real_rows(arena, step.out), step.depth)
    return 0


def factorize_complex(run: Run, step: Step, arena: Grid, block: int) -> int:
    _copy_complex(complex_rows(arena, step.out), step, arena, step.depth, 1.0)
    _factorize(complex_rows(arena, step.out), step.depth)
    return 0


def invert_real(run: Run, step: Step, arena: Grid, block: int) -> int:
    set_identity(real_rows(arena, step.out), step.depth)
    solve_lower(view(arena, step.a), real_rows(arena, step.out), step.depth)
    return 0


def invert_complex(run: Run, step: Step, arena: Grid, block: int) -> int:
    factor, out = complex_rows(arena, step.spare), complex_rows(arena, step.out)
    _copy_complex(factor, step, arena, step.depth, 1.0)
    set_identity(out, step.depth)
    solve_lower(factor, out, step.depth)
    return 0


@jit
def _magnitude(x: Grid, size: int) -> Lanes:
    """The sum of the lower triangle's sizes, which meets every NaN and infinity."""
    total = abs(x[0, 0])
    for i in range(1, size):
        row = abs(x[i, i])
        for j in range(i):
            row += abs(x[i, j])
        total += row
    return total


@jit
def _decompose(step: Step, arena: Grid, a: Grid, z: Grid, magnitude: Lanes, length: int) -> None:
    """``out`` gets a row of eigenvalues and, given a ``form``, the eigenvectors as rows below."""
    size, values = step.depth, real_rows(arena, step.out)
    spare, bands = corner(a, size, 0), corner(real_rows(arena, step.spare), size + 3, 0)
    tridiagonalize(a, spare, bands, size)
    if step.form:
        form_basis(corner(z, 1, 0), a, corner(spare, 2, 0), corner(bands, 2, 0), size)
        diagonalize(bands, corner(bands, 1, 0), corner(values, 1, 0), size, length)
    else:
        find_values(bands, corner(bands, 1, 0), size)
    unit = binade(magnitude) + 0.0 * magnitude
    for i in range(size):
        values[i] = bands[i] * unit


def decompose_real(run: Run, step: Step, arena: Grid, block: int) -> int:
    a, size = real_rows(arena, step.spare), step.depth
    magnitude = _magnitude(view(arena, step.a), size)
    _copy_real(a, step, arena, size, 1.0 / binade(magnitude))
    _decompose(step, arena, a, real_rows(arena, step.out), magnitude, size)
    return 0


def decompose_complex(run: Run, step: Step, arena: Grid, block: int) -> int:
    a, size = complex_rows(arena, step.spare), step.depth
    magnitude = _magnitude(view(arena, step.a), size) + _magnitude(view(arena, step.b), size)
    _copy_complex(a, step, arena, size, 1.0 / binade(magnitude))
    _decompose(step, arena, a, complex_rows(arena, step.out), magnitude, 2 * size)
    return 0
