"""The formulas of the affine-invariant geometry, each of which the CPU runs as one kernel.

A metric is two weights, of the traceless part and of the trace part, or None twice if both are 1.
With a ``name``, a point that is not positive definite raises an error that uses it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arrays import double_dtype, require_square
from ..linalg.basics import (
    add_identity,
    congruence,
    frobenius_inner,
    gram,
    hermitian,
    hermitian_congruence,
    largest_entry,
    product,
    safe_sqrt,
    trace,
    traceless,
)
from ..linalg.eigen import is_spread
from ..linalg.factor import checked_cholesky, cholesky, invert_lower, refuse_failures
from ..linalg.functions import decomposed_function, eigenvalues, matrix_function
from ..linalg.fusion import decline, fused
from ..linalg.spectra import Exp, Log, Power

Weight = Any


def frame(x: Tensor, name: str | None) -> tuple[Tensor, Tensor]:
    """The Cholesky factor and its inverse."""
    factor = cholesky(x) if name is None else checked_cholesky(hermitian(x), name)
    return factor, invert_lower(factor)


@fused(2, 2, 2, 0, 0)
def inner(
    x: Tensor, u: Tensor, v: Tensor | None, shape: Weight, scale: Weight, name: str | None
) -> Tensor:
    _, inverse = frame(x, name)
    u = congruence(inverse, u)
    v = u if v is None else congruence(inverse, v)
    if shape is None:
        return frobenius_inner(u, v)
    of_shapes = frobenius_inner(traceless(u), traceless(v))
    return shape * of_shapes + scale / x.shape[-1] * trace(u) * trace(v)


@fused(2, 2, 0, 0)
def gradient(x: Tensor, u: Tensor, shape: Weight, scale: Weight) -> Tensor:
    half = product(x, u)
    if shape is not None:
        mean = trace(half) / x.shape[-1]
        divisor = (shape * torch.ones_like(mean))[..., None, None]
        half = add_identity(traceless(half) / divisor, mean / scale)
    return hermitian(product(half, x))


def _retract(x: Tensor, u: Tensor, inverse: Tensor) -> Tensor:
    # The sum below would broadcast a single column.
    require_square(u.shape, "u")
    return hermitian(torch.add(x + u, gram(product(inverse, u)), alpha=0.5))


@fused(2, 2)
def retract(x: Tensor, u: Tensor, name: str | None) -> Tensor:
    return _retract(x, u, frame(x, name)[1])


@fused(2, 2, 2)
def retract_and_transport(x: Tensor, u: Tensor, v: Tensor, onto: Any) -> tuple[Tensor, Tensor]:
    factor, inverse = frame(x, "x")
    y = onto(_retract(x, u, inverse))
    root = matrix_function(hermitian_congruence(inverse, y), Power(0.5))
    return y, hermitian_congruence(factor @ root @ inverse, v)


@fused(2, 2, 2)
def retract_and_carry(x: Tensor, u: Tensor, v: Tensor, onto: Any) -> tuple[Tensor, Tensor]:
    """Carrying v along the Cholesky factors is an isometry too, and needs no decomposition."""
    _, inverse = frame(x, None)
    y = onto(_retract(x, u, inverse))
    return y, hermitian_congruence(cholesky(y) @ inverse, v)


@fused(2, 2)
def exponential(x: Tensor, u: Tensor) -> Tensor:
    factor, inverse = frame(x, "x")
    return hermitian_congruence(factor, matrix_function(hermitian_congruence(inverse, u), Exp()))


def _widened(value: Any) -> Any:
    return value.to(double_dtype(value.dtype)) if isinstance(value, Tensor) else value


def _of_pairs(*events: int) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Make ``formula(relative, x, y, ...)`` a function of x, y, ... that is accurate for any pair.

    The two condition numbers multiply. Where that loses the small eigenvalues of x⁻¹·y, a pair is
    taken again in double precision, and then with the product formed only as a factor.
    """

    def decorate(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def carefully(x: Tensor, *others: Any) -> Tensor:
            if x.dtype == double_dtype(x.dtype):
                return formula(True, x, *map(_widened, others))
            frame(x.detach(), "x")  # Its error must speak of the caller's precision.
            found = quickly(*map(_widened, (x, *others)))
            return found.to(x.dtype if found.is_complex() else x.dtype.to_real())

        @fused(*events, rescue=carefully)
        def quickly(x: Tensor, *others: Any) -> Tensor:
            return formula(False, x, *others)

        return quickly

    return decorate


def _decline_spread(values: Tensor) -> None:
    # Single precision has fewer digits to lose, and a cheaper rescue.
    decline(is_spread(values, 1 / 2 if values.dtype == torch.float32 else 2 / 3))


def _relative(inverse: Tensor, y: Tensor, as_root: bool) -> Tensor:
    if as_root:
        return inverse @ checked_cholesky(hermitian(y), "y")
    return hermitian_congruence(inverse, y)


@_of_pairs(2, 2, 2, 0)
def toward(as_root: bool, x: Tensor, y: Tensor, v: Tensor | None, power: Any) -> Tensor:
    """e·x, or e·v·eᴴ if there is a v, for e a power of y·x⁻¹. No power stands for the logarithm."""
    spectrum = Log() if power is None else Power(power)
    factor, inverse = frame(x, "x")
    result, values = decomposed_function(_relative(inverse, y, as_root), spectrum, None, as_root)
    if not as_root:
        _decline_spread(values)
    refuse_failures(y, result, "y (relative to x)")
    if v is None:
        return hermitian_congruence(factor, result)
    return hermitian_congruence((factor @ result @ inverse).to(v.dtype), v)


@_of_pairs(2, 2, 0, 0)
def distance(
    as_root: bool,
    x: Tensor,
    y: Tensor,
    shape: Weight,
    scale: Weight,
    squared: bool,
) -> Tensor:
    values = eigenvalues(_relative(frame(x, "x")[1], y, as_root), as_root)
    if not as_root:
        _decline_spread(values)
    logs = values.log()
    if shape is None:
        value = logs.square().sum(-1)
    else:
        mean = logs.mean(-1, keepdim=True)
        value = shape * (logs - mean).square().sum(-1) + scale * x.shape[-1] * mean.square().sum(-1)
    # Equal points are at distance 0 exactly, or rounding would give their gradient a direction.
    value = value.masked_fill(largest_entry((x - y).detach()) == 0, 0)
    return value if squared else safe_sqrt(value)
