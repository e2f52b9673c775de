"""Functions of Hermitian matrices, through one autograd function."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import as_companion, as_tensor, require_square
from .._precision import full_precision
from ..errors import InputError, first
from . import series
from .basics import (
    add_identity,
    can_branch,
    congruence,
    diagonal,
    hermitian,
    known_hermitian,
    largest_entry,
    product,
)
from .eigen import eigh, eigh_of_square, eigvalsh, graded_eigh
from .factor import cholesky, failed, refuse_indefinite, require_finite
from .first_order import first_order
from .fusion import decline, fused
from .spectra import Exp, Floor, Log, Power, Spectrum
from .symbols import Symbol


def _hermitian_part(x: Tensor, spectrum: Spectrum | None, name: str | None) -> Tensor:
    part = hermitian(x)
    if name is None or torch.compiler.is_compiling():
        return part
    # The exponential turns absolute errors into relative ones, so its scale is at least 1.
    scale = diagonal(part).abs().amax(-1).clamp_min(1 if isinstance(spectrum, Exp) else 0)
    flags = ~(largest_entry(x - part) <= 4e-3 * scale)
    if flags.any():
        require_finite(x, name)
        raise InputError(
            f"{first(name, flags)} is not symmetric (Hermitian). Pass (x + x.mH) / 2 if that "
            "is what you mean."
        )
    return part


def _half_gradient(
    spectrum: Spectrum | None, values: Tensor, vectors: Tensor, given: Tensor
) -> Tensor:
    """The cotangent of x times ``vectors``, from that of f(x), or else that of the eigenvalues."""
    if spectrum is None:
        return vectors * given.unsqueeze(-2)
    rotated = known_hermitian(congruence(vectors.mH, hermitian(given)))
    return product(vectors, spectrum.weigh(rotated, values))


def _with_second_derivatives(found: Tensor, x: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of exp at x is a corner of exp [[x, gradient], [0, x]]."""
    x, gradient, p = hermitian(x), hermitian(gradient), x.shape[-1]
    size = largest_entry(gradient.detach())[..., None, None]
    size = size.masked_fill(size == 0, 1)
    top = torch.cat(torch.broadcast_tensors(x, gradient / size), -1)
    block = torch.cat([top, torch.nn.functional.pad(top[..., :p], (p, 0))], -2)
    smooth = torch.linalg.matrix_exp(block)[..., :p, p:] * size
    return found.detach() + (smooth - smooth.detach())


class _MatrixFunction(torch.autograd.Function):
    """f(x), and x's eigenvalues and eigenvectors. With no spectrum, f(x) is not computed."""

    @staticmethod
    def forward(x: Tensor, spectrum: Spectrum | None, name: str | None, is_root: bool) -> Any:
        if is_root:
            values, vectors = eigh_of_square(x)
        elif name is None or isinstance(spectrum, Exp):
            values, vectors = eigh(_hermitian_part(x, spectrum, name))
        else:
            values, vectors = graded_eigh(_hermitian_part(x, spectrum, name))
        if spectrum is None:
            return None, values, vectors
        checked = name is not None and not torch.compiler.is_compiling()
        if checked and (flags := spectrum.outside(values)) is not None:
            refuse_indefinite(x, flags, str(name))
        scaled = vectors * spectrum.value(values).unsqueeze(-2)
        return known_hermitian(product(scaled, vectors.mH)), values, vectors

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.spectrum, ctx.is_root = inputs[1], inputs[3]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1 if ctx.spectrum else 2 :])
        ctx.save_for_backward(inputs[0], output[1], output[2])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        x, values, vectors = ctx.saved_tensors
        if (gradient := gradients[0 if ctx.spectrum else 1]) is None:
            return None, None, None, None
        with full_precision(x.device):
            right = vectors.mH
            if ctx.is_root:
                # The product vectorsᴴ·x would lose the small singular values.
                vectors, singular, right = torch.linalg.svd(x.detach())
                right = 2 * singular.unsqueeze(-1) * right
            found = product(_half_gradient(ctx.spectrum, values, vectors, gradient), right)
            if isinstance(ctx.spectrum, Exp) and torch.is_grad_enabled():
                return _with_second_derivatives(found, x, gradient), None, None, None
            return first_order(found, x), None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        return _MatrixFunction.apply(args[0].movedim(in_dims[0], 0), *args[1:]), (
            0 if args[1] else None,
            0,
            0,
        )


def decomposed_function(
    x: Tensor, spectrum: Spectrum | None, name: str | None = None, is_root: bool = False
) -> tuple[Tensor, Tensor]:
    """f(x) and the eigenvalues of x; or of x·xᴴ, if x ``is_root``. The first has the derivative."""
    if isinstance(x, Symbol):
        result, values, vectors = _MatrixFunction.forward(x.detach(), spectrum, name, is_root)

        def pull(given: Any) -> Any:
            return known_hermitian(_half_gradient(spectrum, values, vectors, given) @ vectors.mH)

        return (result if spectrum else values).pulled_to(x, pull), values
    with full_precision(x.device):
        if not can_branch(x) or (x.requires_grad and torch.is_grad_enabled()):
            result, values, _ = _MatrixFunction.apply(x, spectrum, name, is_root)
        else:
            # On one matrix, ``apply`` costs as much as the mathematics.
            result, values, _ = _MatrixFunction.forward(x, spectrum, name, is_root)
    return result if spectrum else values, values


def eigenvalues(x: Tensor, is_root: bool = False) -> Tensor:
    """Those of x's Hermitian part. A symmetric function of them has its exact gradient at ties."""
    if is_root or (x.requires_grad and torch.is_grad_enabled()):
        return decomposed_function(x, None, None, is_root)[0]
    return eigvalsh(hermitian(x))


@fused(2)
def matrix_function(x: Tensor, spectrum: Spectrum, name: str | None = None) -> Tensor:
    """f of the Hermitian part of x. With a ``name``, bad input raises an error that uses it."""
    if isinstance(spectrum, Exp) and series.applies(x):
        result = series.exponential(_hermitian_part(x, spectrum, name))
        if result is not None:
            return result
    return decomposed_function(x, spectrum, name)[0]


def _checked(x: Any, spectrum: Spectrum) -> Tensor:
    x = as_tensor(x, "x")
    require_square(x.shape, "x")
    return matrix_function(x, spectrum, "x")


def logm(x: Tensor) -> Tensor:
    """The logarithm of positive definite matrices ``(..., p, p)``.

    Example:
        >>> x = torch.diag(torch.tensor([1.0, 4.0]))
        >>> te.linalg.logm(x).diagonal()
        tensor([0.0000, 1.3863])
    """
    return _checked(x, Log())


def expm(x: Tensor) -> Tensor:
    """The exponential of Hermitian matrices ``(..., p, p)``.

    Example:
        >>> te.linalg.expm(torch.zeros(2, 2)).diagonal()
        tensor([1., 1.])
    """
    return _checked(x, Exp())


def sqrtm(x: Tensor) -> Tensor:
    """The Hermitian square root of positive semidefinite matrices ``(..., p, p)``.

    Example:
        >>> x = torch.diag(torch.tensor([1.0, 4.0]))
        >>> te.linalg.sqrtm(x).diagonal()
        tensor([1., 2.])
    """
    return _checked(x, Power(0.5))


def invsqrtm(x: Tensor) -> Tensor:
    """The Hermitian inverse square root of positive definite matrices ``(..., p, p)``.

    Example:
        >>> x = torch.diag(torch.tensor([1.0, 4.0]))
        >>> te.linalg.invsqrtm(x).diagonal()
        tensor([1.0000, 0.5000])
    """
    return _checked(x, Power(-0.5))


def powm(x: Tensor, exponent: float | Tensor) -> Tensor:
    """A real power of positive definite matrices ``(..., p, p)``.

    A tensor ``exponent`` broadcasts against the batch and is differentiable, at the cost of a
    second decomposition.

    Example:
        >>> x = torch.diag(torch.tensor([1.0, 4.0]))
        >>> te.linalg.powm(x, 1.5).diagonal()
        tensor([1., 8.])
    """
    if not isinstance(exponent, Tensor):
        return _checked(x, Power(float(exponent)))
    logarithm = logm(x)
    exponent = as_companion(exponent, "exponent", logarithm.dtype.to_real(), logarithm.device)
    return matrix_function(logarithm * exponent[..., None, None], Exp())


def _floored(x: Tensor, threshold: float) -> Tensor:
    return matrix_function(x, Floor(threshold))


@fused(2, rescue=_floored)
def _floored_if_need_be(x: Tensor, threshold: float) -> Tensor:
    """Nothing changes where x − floor·I has a Cholesky factor, which is far cheaper to find."""
    part = hermitian(x)
    margin = add_identity(part.detach(), diagonal(part.detach()).abs().mean(-1) * -threshold)
    decline(failed(cholesky(margin)))
    return part


def floor_eigenvalues(x: Tensor, threshold: float) -> Tensor:
    """Raise each eigenvalue to at least ``threshold`` times the matrix's mean eigenvalue."""
    return (_floored_if_need_be if can_branch(x) else _floored)(x, threshold)
