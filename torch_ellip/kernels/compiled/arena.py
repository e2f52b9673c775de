"""What a program's steps stand on: a thread's arena of lanes, and the way in and out of it."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from ..records import WIDTH
from .fields import pair_of
from .lanes import INDEX, LANES, SINGLE, SINGLE_VECTOR, VECTOR, primitive, suffix
from .memory import (
    COMPLEX_GRID,
    GRID,
    INT,
    RUN,
    STEP,
    TRIPLE,
    entry,
    exchanged,
    grid_of,
    lane_places,
)

_WORD = ir.IntType(64)


def _grid(builder: Any, kind: Any, address: Any, row: Any, column: Any) -> Any:
    grid = grid_of(kind)(None)
    for k, value in enumerate((builder.bitcast(address, kind.as_pointer()), row, column)):
        grid = builder.insert_value(grid, value, k)
    return grid


def _arena(vector: Any) -> Any:
    return lambda b, at: _grid(b, vector, b.inttoptr(at, cgutils.voidptr_t), _WORD(0), _WORD(1))


double_arena = primitive(GRID, INT)(_arena(VECTOR))
single_arena = primitive(SINGLE[GRID], INT)(_arena(SINGLE_VECTOR))


def _vector(arena: Any) -> Any:
    return arena.type.elements[0].pointee


def _lane(builder: Any, arena: Any, index: Any) -> Any:
    return builder.gep(builder.extract_value(arena, 0), [index])


@primitive(INT, GRID)
def width(builder: Any, arena: Any) -> Any:
    return _WORD(_vector(arena).count)


@primitive(GRID, GRID, TRIPLE)
def view(builder: Any, arena: Any, placed: Any) -> Any:
    first, row, column = cgutils.unpack_tuple(builder, placed, 3)
    return _grid(builder, _vector(arena), _lane(builder, arena, first), row, column)


@primitive(GRID, GRID, TRIPLE)
def real_rows(builder: Any, arena: Any, placed: Any) -> Any:
    """A ``view`` whose columns are known to be adjacent."""
    return builder.insert_value(view(builder, arena, placed), _WORD(1), 2)


@primitive(COMPLEX_GRID, GRID, TRIPLE)
def complex_rows(builder: Any, arena: Any, placed: Any) -> Any:
    """Rows of interleaved real and imaginary parts."""
    first, row, _ = cgutils.unpack_tuple(builder, placed, 3)
    start, pairs = _lane(builder, arena, first), builder.ashr(row, _WORD(1))
    return _grid(builder, pair_of(_vector(arena)), start, pairs, _WORD(1))


@primitive(STEP, INT)
def step_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)


@primitive(INT, RUN)
def address_of(builder: Any, record: Any) -> Any:
    return builder.ptrtoint(record, _WORD)


@primitive(INT, INT, INT)
def word(builder: Any, table: Any, index: Any) -> Any:
    return builder.load(builder.gep(builder.inttoptr(table, _WORD.as_pointer()), [index]))


@primitive(types.float64, INT, INT)
def number(builder: Any, table: Any, index: Any) -> Any:
    return builder.bitcast(word(builder, table, index), ir.DoubleType())


@primitive(LANES, LANES, INT, twin=False)
@primitive(LANES, SINGLE[LANES], INT, twin=False)
def widened(builder: Any, x: Any, half: Any) -> Any:
    """Half 0 or 1 of a register of singles, as doubles. Doubles are their own half 0."""
    if x.type == VECTOR:
        return x
    low, high = (
        builder.shuffle_vector(x, x, ir.VectorType(INDEX, WIDTH)(list(range(k, k + WIDTH))))
        for k in (0, WIDTH)
    )
    chosen = builder.select(builder.icmp_signed("==", half, _WORD(0)), low, high)
    return builder.fpext(chosen, VECTOR)


@primitive(types.none, GRID, INT, INT, INT, LANES, twin=False)
@primitive(types.none, SINGLE[GRID], INT, INT, INT, LANES, twin=False)
def set_half(builder: Any, grid: Any, i: Any, j: Any, half: Any, x: Any) -> None:
    """The reverse of ``widened``, into grid[i, j]."""
    kind = ir.VectorType(_vector(grid).element, WIDTH)
    halves = builder.bitcast(entry(builder, grid, i, j), kind.as_pointer())
    builder.store(builder.fptrunc(x, kind), builder.gep(halves, [half]))


def _masked(builder: Any, place: Any, count: Any, value: Any = None) -> Any:
    """Load, or store ``value``, touching only the first ``count`` numbers."""
    vector = place.type.pointee
    indices = ir.VectorType(INDEX, vector.count)
    limit = builder.insert_element(indices(None), builder.trunc(count, INDEX), INDEX(0))
    limit = builder.shuffle_vector(limit, limit, indices(None))
    mask = builder.icmp_signed("<", indices(list(range(vector.count))), limit)
    if value is None:
        name, result, arguments = "load", vector, [place, INDEX(1), mask, vector(None)]
    else:
        name, result, arguments = "store", ir.VoidType(), [value, place, INDEX(1), mask]
    kind = ir.FunctionType(result, [x.type for x in arguments])
    name = f"llvm.masked.{name}.{suffix(vector)}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _square(builder: Any, arena: Any, address: Any, step: Any, last: Any, table: Any) -> Any:
    """Each lane's place in the caller's array, and each number's in the arena."""
    vector = _vector(arena)
    outside = lane_places(builder, address, step, last, vector, vector.count)
    indices = (word(builder, table, _WORD(k)) for k in range(vector.count))
    return outside, (_lane(builder, arena, index) for index in indices)


@primitive(types.none, GRID, INT, INT, INT, INT, INT)
def read_square(builder: Any, *arguments: Any) -> None:
    """From each lane's address, up to ``count`` adjacent numbers, to the lanes in ``table``."""
    *where, count = arguments
    outside, inside = _square(builder, *where)
    runs = [cgutils.alloca_once(builder, place.type.pointee) for place in outside]
    with builder.if_else(builder.icmp_signed(">=", count, _WORD(len(runs)))) as branches:
        for whole, branch in zip((True, False), branches):
            with branch:
                for run, place in zip(runs, outside):
                    x = builder.load(place, align=1) if whole else _masked(builder, place, count)
                    builder.store(x, run)
    for x, place in zip(exchanged(builder, [builder.load(run) for run in runs]), inside):
        builder.store(x, place)


@primitive(types.none, GRID, INT, INT, INT, INT, INT)
def write_square(builder: Any, *arguments: Any) -> None:
    """The reverse of ``read_square``. Lanes past the last hold the same numbers as it does."""
    *where, count = arguments
    outside, inside = _square(builder, *where)
    runs = exchanged(builder, [builder.load(place) for place in inside])
    with builder.if_else(builder.icmp_signed(">=", count, _WORD(len(runs)))) as (whole, part):
        with whole:
            for x, place in zip(runs, outside):
                builder.store(x, place, align=1)
        with part:
            for x, place in zip(runs, outside):
                _masked(builder, place, count, x)
