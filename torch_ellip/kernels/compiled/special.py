"""Logarithms, exponentials and polygamma functions in lanes, to a few units of rounding."""

import math
from typing import Any

from numba.extending import overload_method

from .lanes import (
    LANES,
    Lanes,
    at_least,
    at_most,
    exponent,
    inline,
    jit,
    power_of_two,
    splat,
    sqrt,
    where,
)

_LOG_2 = math.log(2)
# log 2 in two parts, the first with few enough bits that its multiples are exact.
_LOG_2_HEAD, _LOG_2_TAIL = 0.6931471803691238, 1.9082149292705877e-10
_ROOT_2 = math.sqrt(2)
_ROUNDER = 1.5 * 2.0**52
_ATANH = tuple(2 / k for k in range(21, 0, -2))
_EXP = tuple(1 / math.factorial(k) for k in range(13, 0, -1))
_BERNOULLI = (7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)
_SHIFT = 8


@inline
def log(x: Lanes) -> Lanes:
    """NaN unless x is positive and far from overflow and underflow."""
    k = exponent(x * _ROOT_2)
    mantissa = x * power_of_two(-k)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square, series = ratio * ratio, splat(0.0)
    for coefficient in _ATANH:
        series = series * square + coefficient
    return where((x > 1e-307) & (x < 1e307), k * _LOG_2 + series * ratio, math.nan)


@inline
def log1p(x: Lanes) -> Lanes:
    rounded = 1.0 + x
    return log(rounded) + (x - (rounded - 1.0)) / rounded


@jit
def any_log(x: Lanes) -> Lanes:
    """``log`` over the whole range, with its infinities."""
    k = where(x < 1.0, 64.0, -64.0)
    far = (x < 1e-300) | (x > 1e300)
    value = log(where(far, x * power_of_two(k), x)) - where(far, k * _LOG_2, 0.0)
    return where(abs(x) <= 0.0, -math.inf, where(x >= math.inf, math.inf, value))


@inline
def _split_exponential(x: Lanes) -> tuple[Lanes, Lanes]:
    """k and r, for exp x = 2^k·(1 + r)."""
    k = (x * (1 / _LOG_2) + _ROUNDER) - _ROUNDER
    rest, series = (x - k * _LOG_2_HEAD) - k * _LOG_2_TAIL, splat(0.0)
    for coefficient in _EXP:
        series = series * rest + coefficient
    return k, series * rest


@jit
def exp(x: Lanes) -> Lanes:
    k, excess = _split_exponential(at_most(at_least(x, -746.0), 710.0))
    # In two factors, so that the product overflows and underflows as it should.
    half = (0.5 * k + _ROUNDER) - _ROUNDER
    return (1.0 + excess) * power_of_two(half) * power_of_two(k - half)


@jit
def expm1(x: Lanes) -> Lanes:
    k, excess = _split_exponential(at_most(at_least(x, -40.0), 710.0))
    half = power_of_two(k - 1.0)
    return 2.0 * (half * excess + (half - 0.5))


@jit
def polygamma_remainders(x: Lanes) -> tuple[Lanes, Lanes]:
    """ψ(x) − log x and ψ′(x) − 1/x, whose differences keep their digits at a large x."""
    inverse = 1.0 / (x + _SHIFT)
    square, order = inverse * inverse, 2.0 * len(_BERNOULLI)
    first, second = splat(0.0), splat(0.0)
    for number in _BERNOULLI:
        first, second = (first + number / order) * square, (second + number) * square
        order -= 2
    first = log1p(_SHIFT / x) - 0.5 * inverse - first
    second = (second + 0.5 * inverse - _SHIFT / x) * inverse
    for i in range(_SHIFT):
        term = 1.0 / (x + i)
        first, second = first - term, second + term * term
    return first, second


def _define_methods() -> None:
    """The tensor methods that ``formulas`` uses."""
    methods: dict[str, Any] = {
        "log": lambda x: lambda x: log(x),
        "exp": lambda x: lambda x: exp(x),
        "sqrt": lambda x: lambda x: sqrt(x),
        "clamp_min": lambda x, bound: lambda x, bound: at_least(x, bound),
    }
    for name, method in methods.items():
        overload_method(type(LANES), name)(method)


_define_methods()
