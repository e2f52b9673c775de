"""A Numba type for one vector register, with which a kernel reads like scalar code.

LLVM lowers it to whatever the processor has: one AVX-512 register, two of AVX2, four of NEON.
Lanes never mix, except in ``lane_sum`` and ``some``, so a NaN stays in its own.

A register holds 8 doubles or 16 singles. A primitive is declared for doubles, and serves both.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import (
    lower_builtin,
    lower_cast,
    models,
    register_jitable,
    register_model,
)

from ..records import WIDTH

# What compiled functions' annotations call the two types. Only Numba can hold their values.
type Lanes = Any
type Mask = Any

INDEX = ir.IntType(32)
VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
SINGLE_VECTOR = ir.VectorType(ir.FloatType(), 2 * WIDTH)
_BITS = ir.VectorType(ir.IntType(64), WIDTH)

_OPTIONS = {"error_model": "numpy", "no_rewrites": True, "no_cfunc_wrapper": True}
jit: Callable[[Any], Any] = register_jitable(**_OPTIONS)
# For the short functions of inner loops.
inline: Callable[[Any], Any] = register_jitable(**_OPTIONS, forceinline=True)


class _LanesType(types.Type):
    """A number stands for itself in every lane."""

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float | types.Integer) else None

    def unify(self, context: Any, other: Any) -> Any:
        return self if isinstance(other, types.Float | types.Integer) else None


class _MaskType(types.Type):
    pass


# The single-precision twin of each of our types.
SINGLE: dict[Any, Any] = {}
_REPRESENTATIONS: dict[Any, Any] = {}


def represent(kind: type, name: str, *representations: Any) -> Any:
    """A type whose values are the first LLVM type. A second makes its twin in ``SINGLE``."""
    twins = [kind(prefix + name) for prefix, _ in zip(("", "Single"), representations)]
    _REPRESENTATIONS.update(zip(twins, representations))
    SINGLE[twins[0]] = twins[-1]
    register_model(kind)(
        lambda manager, own: models.PrimitiveModel(manager, own, _REPRESENTATIONS[own])
    )
    return twins[0]


LANES = represent(_LanesType, "Lanes", VECTOR, SINGLE_VECTOR)
MASK = represent(_MaskType, "Mask", *(ir.VectorType(ir.IntType(1), k * WIDTH) for k in (1, 2)))


def broadcast(builder: Any, value: Any, vector: Any = VECTOR) -> Any:
    first = builder.insert_element(vector(ir.Undefined), value, INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INDEX, vector.count)(None))


@lower_cast(types.Number, _LanesType)
@lower_cast(types.IntegerLiteral, _LanesType)
def _from_number(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    number = context.cast(
        builder, value, source, types.float64 if target == LANES else types.float32
    )
    return broadcast(builder, number, _REPRESENTATIONS[target])


def primitive(
    result: Any, *arguments: Any, overloads: tuple[Any, ...] = (), twin: bool = True
) -> Any:
    """Make ``emit(builder, *values)`` a function of compiled code, or the meaning of operators.

    Unlike Numba's ``overload``, this compiles nothing for each use.
    """
    signatures = {arguments: result}
    if twin:
        signatures.setdefault(
            tuple(SINGLE.get(x, x) for x in arguments), SINGLE.get(result, result)
        )

    def define(emit: Any) -> Any:
        def generic(self: Any, given: Any, keywords: Any) -> Any:
            for wanted, returned in signatures.items():
                ours = len(given) == len(wanted) and (not overloads or wanted[0] in given)
                if ours and all(map(self.context.can_convert, given, wanted)):
                    return returned(*wanted)
            return None

        def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.none else value

        for function in overloads or (emit,):
            template = type("Primitive", (AbstractTemplate,), {"key": function, "generic": generic})
            infer_global(function, types.Function(template))
            for wanted in signatures:
                lower_builtin(function, *wanted)(lowering)
        return emit

    return define


def suffix(vector: Any) -> str:
    """How the names of LLVM's intrinsics spell this type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def llvm(builder: Any, name: str, *values: Any) -> Any:
    vector = values[0].type
    kind = ir.FunctionType(vector, [vector] * len(values))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix(vector)}")
    return builder.call(function, values)


def _define_operators() -> None:
    for name, instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul")):
        both = getattr(operator, name), getattr(operator, f"i{name}")
        primitive(LANES, LANES, LANES, overloads=both)(
            lambda b, x, y, name=instruction: getattr(b, name)(x, y, flags=("contract",))
        )
    division = operator.truediv, operator.itruediv
    primitive(LANES, LANES, LANES, overloads=division)(lambda b, x, y: b.fdiv(x, y))
    primitive(LANES, LANES, overloads=(operator.neg,))(lambda b, x: b.fneg(x))
    primitive(LANES, LANES, overloads=(abs,))(lambda b, x: llvm(b, "fabs", x))
    for name, sign in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">=")):
        primitive(MASK, LANES, LANES, overloads=(getattr(operator, name),))(
            lambda b, x, y, sign=sign: b.fcmp_ordered(sign, x, y)
        )
    primitive(MASK, MASK, MASK, overloads=(operator.and_, operator.iand))(
        lambda b, x, y: b.and_(x, y)
    )
    primitive(MASK, MASK, MASK, overloads=(operator.or_, operator.ior))(lambda b, x, y: b.or_(x, y))
    primitive(MASK, MASK, overloads=(operator.invert,))(lambda b, x: b.not_(x))


_define_operators()


@primitive(LANES, LANES)
def splat(builder: Any, x: Any) -> Any:
    return x


@primitive(LANES, types.float64)
def counting_from(builder: Any, first: Any) -> Any:
    return builder.fadd(broadcast(builder, first), VECTOR([float(i) for i in range(WIDTH)]))


@primitive(LANES, LANES)
def sqrt(builder: Any, x: Any) -> Any:
    return llvm(builder, "sqrt", x)


@primitive(LANES, MASK, LANES, LANES)
def where(builder: Any, mask: Any, x: Any, y: Any) -> Any:
    return builder.select(mask, x, y)


@primitive(LANES, LANES, LANES)
def at_least(builder: Any, x: Any, bound: Any) -> Any:
    """A NaN in x stays, as in ``torch.clamp``."""
    return builder.select(builder.fcmp_ordered("<", x, bound), bound, x)


@primitive(LANES, LANES, LANES)
def at_most(builder: Any, x: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, bound), bound, x)


@primitive(types.boolean, MASK)
def some(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(mask.type.count)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


def _butterfly(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for level in range(WIDTH.bit_length() - 1):
        partners = ir.VectorType(INDEX, WIDTH)([i ^ (1 << level) for i in range(WIDTH)])
        x = combine(x, builder.shuffle_vector(x, x, partners))
    return x


@primitive(LANES, LANES, twin=False)
def lane_sum(builder: Any, x: Any) -> Any:
    """The sum of the lanes, in every lane."""
    return _butterfly(builder, x, builder.fadd)


@primitive(LANES, LANES, twin=False)
def lane_max(builder: Any, x: Any) -> Any:
    return _butterfly(builder, x, lambda a, b: at_least(builder, a, b))


def _bits(value: int) -> Any:
    return _BITS([value] * WIDTH)


@primitive(LANES, LANES, twin=False)
def exponent(builder: Any, x: Any) -> Any:
    """floor(log₂ x), for a positive normal x."""
    biased = builder.lshr(builder.bitcast(x, _BITS), _bits(52))
    shifted = builder.bitcast(builder.or_(biased, _bits(0x433 << 52)), VECTOR)
    return builder.fsub(shifted, VECTOR([2.0**52 + 1023] * WIDTH))


@primitive(LANES, LANES)
def binade(builder: Any, x: Any) -> Any:
    """The largest power of two within |x|, and never less than the least normal number."""
    bits, fraction = (64, 52) if x.type == VECTOR else (32, 23)
    words = ir.VectorType(ir.IntType(bits), x.type.count)
    least, field = (words([k] * words.count) for k in (2**fraction, 2 ** (bits - 1) - 2**fraction))
    power = builder.bitcast(builder.and_(builder.bitcast(x, words), field), x.type)
    return at_least(builder, power, builder.bitcast(least, x.type))


@primitive(LANES, LANES)
def rounding(builder: Any, x: Any) -> Any:
    """The unit roundoff of x's precision."""
    return x.type([2.0 ** (-53 if x.type == VECTOR else -24)] * x.type.count)


@primitive(LANES, LANES, twin=False)
def power_of_two(builder: Any, k: Any) -> Any:
    """2^k, for a whole k from −1022 to 1023."""
    biased = builder.bitcast(builder.fadd(k, VECTOR([2.0**52 + 1023] * WIDTH)), _BITS)
    return builder.bitcast(builder.shl(biased, _bits(52)), VECTOR)
