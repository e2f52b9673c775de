"""Compiled access to the shared records, to grids of lanes, and to the callers' arrays.

All of it is raw addresses: Numba's own arrays would multiply the time to compile.
"""

import ctypes
import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, lower_setattr_generic

from ..records import (
    LANE_BYTES,
    TILE,
    WIDTH,
    Job,
    Placed,
    Run,
    Step,
    StoredGrid,
    StoredLanes,
    Strided,
    Work,
)
from ..registers import registers
from .fields import COMPLEX, pair_of
from .lanes import INDEX, LANES, SINGLE_VECTOR, VECTOR, broadcast, llvm, primitive, represent

type Grid = Any

INT, PAIR = types.int64, types.UniTuple(types.int64, 2)
_WORD = ir.IntType(64)
TRIPLE = types.UniTuple(INT, 3)


class _GridType(types.Type):
    pass


class _RecordType(types.Type):
    """The address of one of ``records``' structures, whose fields are its attributes."""


def grid_of(entry: Any) -> Any:
    """The first entry's address, and the entries from one row, and one column, to the next."""
    return ir.LiteralStructType([entry.as_pointer(), _WORD, _WORD])


GRID = represent(_GridType, "Grid", grid_of(VECTOR), grid_of(SINGLE_VECTOR))
COMPLEX_GRID = represent(
    _GridType, "ComplexGrid", grid_of(pair_of(VECTOR)), grid_of(pair_of(SINGLE_VECTOR))
)
_STRUCTURES: dict[Any, Any] = {
    represent(_RecordType, kind.__name__, cgutils.voidptr_t): kind
    for kind in (Job, Work, Strided, Run, Step)
}
JOB, WORK, STRIDED, RUN, STEP = _STRUCTURES
_FIELD_TYPES = {
    ctypes.c_int64: INT,
    ctypes.c_double: types.float64,
    StoredLanes: LANES,
    StoredGrid: GRID,
    Strided: STRIDED,
    Placed: TRIPLE,
}


@infer_getattr
class _RecordFields(AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, record: Any, name: str) -> Any:  # type: ignore[override]
        return _FIELD_TYPES.get(dict(_STRUCTURES[record]._fields_).get(name))


def _field(context: Any, builder: Any, record: Any, value: Any, name: str) -> tuple[Any, Any]:
    structure = _STRUCTURES[record]
    kind = _FIELD_TYPES[dict(structure._fields_)[name]]
    address = builder.gep(value, [_WORD(getattr(structure, name).offset)])
    if kind == STRIDED:
        return kind, address
    return kind, builder.bitcast(address, context.get_value_type(kind).as_pointer())


@lower_getattr_generic(_RecordType)
def _get_field(context: Any, builder: Any, record: Any, value: Any, name: str) -> Any:
    kind, address = _field(context, builder, record, value, name)
    if kind == STRIDED:
        return address
    field = builder.load(address, align=8)
    if record != WORK or kind == GRID:
        # No store can change it, so LLVM may move it, and the branches on it, out of loops.
        field.set_metadata("invariant.load", builder.module.add_metadata([]))
    # A stored grid's columns are adjacent, and a constant step spares a register.
    return builder.insert_value(field, _WORD(1), 2) if kind == GRID else field


@lower_setattr_generic(_RecordType)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, address = _field(context, builder, signature.args[0], values[0], name)
    builder.store(context.cast(builder, values[1], signature.args[1], kind), address, align=8)


@primitive(WORK, INT)
def work_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)


@primitive(INT, RUN, INT)
@primitive(INT, JOB, INT)
def claim(builder: Any, job: Any, offset: Any) -> Any:
    """Take the next number from the counter at this offset, which all threads share."""
    counter = builder.bitcast(builder.gep(job, [offset]), _WORD.as_pointer())
    return builder.atomic_rmw("add", counter, _WORD(1), "monotonic")


@primitive(INT, INT, RUN, STEP, GRID, INT)
@primitive(INT, INT, JOB, WORK, WORK, INT, INT)
def call(builder: Any, address: Any, *arguments: Any) -> Any:
    """Call the piece at this address."""
    kind = ir.FunctionType(_WORD, [value.type for value in arguments])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def entry(builder: Any, grid: Any, i: Any, j: Any) -> Any:
    # Loops over grids are short, and vectors already. Unrolled, they compile and run more slowly.
    builder.function.attributes.add("optsize")
    start, row, column = (builder.extract_value(grid, k) for k in range(3))
    return builder.gep(start, [builder.add(builder.mul(i, row), builder.mul(j, column))])


def _define_indexing() -> None:
    """``grid[i, j]``, and ``grid[j]`` for the first row."""

    def store(builder: Any, x: Any, place: Any) -> None:
        if x.type != place.type.pointee:
            x = builder.insert_value(place.type.pointee(None), x, 0)
        builder.store(x, place)

    for index, split in (
        (PAIR, lambda b, pair: cgutils.unpack_tuple(b, pair, 2)),
        (INT, lambda b, j: (_WORD(0), j)),
    ):
        for grid, value in ((GRID, LANES), (COMPLEX_GRID, COMPLEX)):
            primitive(value, grid, index, overloads=(operator.getitem,))(
                lambda b, grid, at, split=split: b.load(entry(b, grid, *split(b, at)))
            )
        for grid, value in ((GRID, LANES), (COMPLEX_GRID, COMPLEX), (COMPLEX_GRID, LANES)):
            primitive(types.none, grid, index, value, overloads=(operator.setitem,))(
                lambda b, grid, at, x, split=split: store(b, x, entry(b, grid, *split(b, at)))
            )


_define_indexing()


@primitive(COMPLEX_GRID, COMPLEX_GRID, INT, INT)
@primitive(GRID, GRID, INT, INT)
def corner(builder: Any, grid: Any, i: Any, j: Any) -> Any:
    """The grid from row i and column j on."""
    return builder.insert_value(grid, entry(builder, grid, i, j), 0)


@primitive(LANES, GRID, INT, INT, INT, twin=False)
def lane_of(builder: Any, grid: Any, i: Any, j: Any, lane: Any) -> Any:
    """One lane of grid[i, j], in every lane."""
    numbers = builder.bitcast(entry(builder, grid, i, j), VECTOR.element.as_pointer())
    return broadcast(builder, builder.load(builder.gep(numbers, [lane])))


@primitive(COMPLEX_GRID, COMPLEX_GRID)
@primitive(GRID, GRID)
def transposed(builder: Any, grid: Any) -> Any:
    row, column = (builder.extract_value(grid, k) for k in (1, 2))
    return builder.insert_value(builder.insert_value(grid, column, 1), row, 2)


@primitive(GRID, GRID, INT)
def every(builder: Any, grid: Any, step: Any) -> Any:
    """Every ``step``-th row."""
    return builder.insert_value(grid, builder.mul(builder.extract_value(grid, 1), step), 1)


def _tile(builder: Any, grids: tuple[Any, ...], depth: Any, sign: Any, turn: int) -> None:
    """``turn`` is −1 to conjugate the right factor. A complex tile takes a part at a time."""
    out, left, right = grids
    kind = out.type.elements[0].pointee
    plain = isinstance(kind, ir.VectorType)
    # For each part of the result: a part of each factor, and the sign of their product.
    parts = [[(0, 0, 1)]] if plain else [[(0, 0, 1), (1, 1, -turn)], [(1, 0, 1), (0, 1, turn)]]

    # The sums must stay in half of the registers. Where those are narrow or few, the tile is cut
    # into slices of its lanes, and into bands of columns.
    lanes = kind if plain else kind.elements[0]
    slices, band = LANE_BYTES // registers().bytes, registers().number // (2 * TILE)
    register = ir.VectorType(lanes.element, lanes.count // slices)
    pairs = [(i, j) for i in range(TILE) for j in range(band)]

    with cgutils.for_range(builder, _WORD(slices * TILE // band)) as cut:
        own_slice = builder.urem(cut.index, _WORD(slices))
        start = builder.mul(builder.udiv(cut.index, _WORD(slices)), _WORD(band))
        rows, columns = (
            list(map(_WORD, range(TILE))),
            [builder.add(start, _WORD(j)) for j in range(band)],
        )

        def place(grid: Any, i: Any, j: Any, part: int) -> Any:
            address = builder.bitcast(entry(builder, grid, i, j), register.as_pointer())
            offset = builder.add(own_slice, _WORD(part * slices))
            return builder.gep(address, [offset], source_etype=register)

        def read(*where: Any) -> Any:
            return builder.load(place(*where), typ=register)

        for part, terms in enumerate(parts):
            sums = {pair: cgutils.alloca_once_value(builder, register(None)) for pair in pairs}
            with cgutils.for_range(builder, depth) as loop:
                for first, second, factor in terms:
                    a = [read(left, i, loop.index, first) for i in rows]
                    b = [read(right, j, loop.index, second) for j in columns]
                    b = b if factor > 0 else [builder.fneg(x) for x in b]
                    for (i, j), slot in sums.items():
                        total = llvm(builder, "fmuladd", a[i], b[j], builder.load(slot))
                        builder.store(total, slot)
            for case, combine in ((0, None), (1, builder.fadd), (-1, builder.fsub)):
                with builder.if_then(builder.icmp_signed("==", sign, _WORD(case))):
                    for (i, j), slot in sums.items():
                        own, value = (out, rows[i], columns[j], part), builder.load(slot)
                        builder.store(combine(read(*own), value) if combine else value, place(*own))


@primitive(types.none, COMPLEX_GRID, COMPLEX_GRID, COMPLEX_GRID, INT, INT)
@primitive(types.none, GRID, GRID, GRID, INT, INT)
def tile_product(builder: Any, out: Any, left: Any, right: Any, depth: Any, sign: Any) -> None:
    """out[i, j] += sign·Σₖ left[i, k]·right[j, k] on one tile, in registers. Sign 0 overwrites."""
    _tile(builder, (out, left, right), depth, sign, 1)


@primitive(types.none, COMPLEX_GRID, COMPLEX_GRID, COMPLEX_GRID, INT, INT)
@primitive(types.none, GRID, GRID, GRID, INT, INT)
def tile_inner(builder: Any, out: Any, left: Any, right: Any, depth: Any, sign: Any) -> None:
    """``tile_product`` with the conjugate of ``right``."""
    _tile(builder, (out, left, right), depth, sign, -1)


def lane_places(
    builder: Any, address: Any, step: Any, last: Any, kind: Any, count: int = WIDTH
) -> list[Any]:
    """Each lane's address. Lanes past ``last`` repeat it, so nothing is touched out of bounds."""
    start, places = builder.inttoptr(address, cgutils.voidptr_t), []
    for lane in map(_WORD, range(count)):
        index = builder.select(builder.icmp_signed("<", lane, last), lane, last)
        place = builder.gep(start, [builder.mul(index, step)])
        places.append(builder.bitcast(place, kind.as_pointer()))
    return places


def exchanged(builder: Any, rows: list[Any]) -> list[Any]:
    """The transpose of a square of vectors."""
    rows, count = list(rows), len(rows)
    for bit in (1 << level for level in range(count.bit_length() - 1)):
        low = [k + count - bit if k & bit else k for k in range(count)]
        masks = [ir.VectorType(INDEX, count)([k + shift for k in low]) for shift in (0, bit)]
        for i in (i for i in range(count) if not i & bit):
            pair = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = (builder.shuffle_vector(*pair, mask) for mask in masks)
    return rows


def _movers(kind: Any) -> tuple[Any, ...]:
    """For one precision: a number for each lane, and a run of WIDTH adjacent ones, in and out.

    Stores go backward, so that the last real lane overwrites those that repeat its address.
    """
    run = ir.VectorType(kind, WIDTH)

    @primitive(LANES, INT, INT, INT)
    def gather(builder: Any, address: Any, step: Any, last: Any) -> Any:
        vector = run(ir.Undefined)
        for lane, place in enumerate(lane_places(builder, address, step, last, kind)):
            vector = builder.insert_element(vector, builder.load(place, align=1), INDEX(lane))
        return builder.fpext(vector, VECTOR)

    @primitive(types.none, INT, INT, INT, LANES, twin=False)
    def scatter(builder: Any, address: Any, step: Any, last: Any, x: Any) -> None:
        vector, places = builder.fptrunc(x, run), lane_places(builder, address, step, last, kind)
        for lane in reversed(range(WIDTH)):
            builder.store(builder.extract_element(vector, INDEX(lane)), places[lane], align=1)

    @primitive(types.none, INT, INT, INT, GRID, twin=False)
    def gather_run(builder: Any, address: Any, step: Any, last: Any, grid: Any) -> None:
        runs = [builder.load(x, align=1) for x in lane_places(builder, address, step, last, run)]
        for j, x in enumerate(exchanged(builder, [builder.fpext(x, VECTOR) for x in runs])):
            builder.store(x, entry(builder, grid, _WORD(0), _WORD(j)))

    @primitive(types.none, INT, INT, INT, GRID, twin=False)
    def scatter_run(builder: Any, address: Any, step: Any, last: Any, grid: Any) -> None:
        columns = [builder.load(entry(builder, grid, _WORD(0), _WORD(j))) for j in range(WIDTH)]
        pairs = zip(exchanged(builder, columns), lane_places(builder, address, step, last, run))
        for x, place in reversed(list(pairs)):
            builder.store(builder.fptrunc(x, run), place, align=1)

    return gather, scatter, gather_run, scatter_run


gather_single, scatter_single, gather_singles, scatter_singles = _movers(ir.FloatType())
gather_double, scatter_double, gather_doubles, scatter_doubles = _movers(ir.DoubleType())


@primitive(types.none, INT, INT)
def prefetch(builder: Any, address: Any, step: Any) -> None:
    """Start to bring each lane's address, which need not be valid, into the cache."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INDEX, INDEX, INDEX])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for place in lane_places(builder, address, step, _WORD(WIDTH), ir.IntType(8)):
        builder.call(function, [place, *map(INDEX, (0, 2, 1))])
