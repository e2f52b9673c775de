"""Complex lanes, so that one text of an algorithm serves both fields.

A real operand goes on the right of a complex one.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from .lanes import LANES, SINGLE_VECTOR, VECTOR, primitive, represent

_FUSED = ("contract",)


class _ComplexType(types.Type):
    pass


def pair_of(vector: Any) -> Any:
    return ir.LiteralStructType([vector, vector])


COMPLEX = represent(_ComplexType, "ComplexLanes", pair_of(VECTOR), pair_of(SINGLE_VECTOR))


def _parts(builder: Any, x: Any) -> list[Any]:
    return [x] if isinstance(x.type, ir.VectorType) else cgutils.unpack_tuple(builder, x, 2)


def _joined(builder: Any, parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else cgutils.make_anonymous_struct(builder, parts)


def _sum(name: str) -> Any:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        left, right = _parts(builder, x), _parts(builder, y)
        both = [getattr(builder, name)(a, b, flags=_FUSED) for a, b in zip(left, right)]
        return _joined(builder, both + left[len(both) :])

    return emit


def _scaled(name: str) -> Any:
    return lambda b, x, y: _joined(b, [getattr(b, name)(a, y, flags=_FUSED) for a in _parts(b, x)])


def _product(builder: Any, x: Any, y: Any) -> Any:
    (a, b), (c, d) = _parts(builder, x), _parts(builder, y)
    ac, bd, ad, bc = (
        builder.fmul(*pair, flags=_FUSED) for pair in ((a, c), (b, d), (a, d), (b, c))
    )
    return _joined(
        builder, [builder.fsub(ac, bd, flags=_FUSED), builder.fadd(ad, bc, flags=_FUSED)]
    )


def _define_operators() -> None:
    for name, other, emit in (
        ("add", COMPLEX, _sum("fadd")),
        ("add", LANES, _sum("fadd")),
        ("sub", COMPLEX, _sum("fsub")),
        ("mul", COMPLEX, _product),
        ("mul", LANES, _scaled("fmul")),
        ("truediv", LANES, _scaled("fdiv")),
    ):
        both = getattr(operator, name), getattr(operator, f"i{name}")
        primitive(COMPLEX, COMPLEX, other, overloads=both)(emit)


_define_operators()


@primitive(COMPLEX, LANES, LANES)
def from_parts(builder: Any, x: Any, y: Any) -> Any:
    return _joined(builder, [x, y])


@primitive(LANES, COMPLEX)
@primitive(LANES, LANES)
def real(builder: Any, x: Any) -> Any:
    return _parts(builder, x)[0]


@primitive(COMPLEX, COMPLEX)
@primitive(LANES, LANES)
def conj(builder: Any, x: Any) -> Any:
    first, *rest = _parts(builder, x)
    return _joined(builder, [first, *map(builder.fneg, rest)])


@primitive(LANES, COMPLEX)
@primitive(LANES, LANES)
def squared(builder: Any, x: Any) -> Any:
    """|x|²."""
    first, *rest = (builder.fmul(part, part, flags=_FUSED) for part in _parts(builder, x))
    return builder.fadd(first, rest[0], flags=_FUSED) if rest else first
