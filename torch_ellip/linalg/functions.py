"""Functions of Hermitian matrices, through one autograd function."""

import inspect
from typing import Any

import torch
from torch import Tensor

from .._arrays import as_companion, as_tensor, require_square, without_autocast
from ..errors import InputError, first
from . import series
from .basics import (
    add_identity,
    all_finite,
    can_branch,
    congruence,
    diagonal,
    hermitian,
    product,
    real_entries,
)
from .eigen import eigh, eigh_of_square, graded_eigh
from .factor import indefinite, refuse_indefinite, require_finite
from .first_order import first_order
from .recent import recall, remember
from .spectra import Exp, Floor, Log, Power, Spectrum


def _hermitian_part(x: Tensor, spectrum: Spectrum, name: str | None) -> Tensor:
    part = hermitian(x)
    if name is None or torch.compiler.is_compiling():
        return part
    # The exponential turns absolute errors into relative ones, so its scale is at least 1.
    scale = diagonal(part).abs().amax(-1).clamp_min(1 if isinstance(spectrum, Exp) else 0)
    flags = ~(real_entries(x - part).abs().amax(-1) <= 4e-3 * scale)
    if flags.any():
        require_finite(x, name)
        raise InputError(
            f"{first(name, flags)} is not symmetric (Hermitian). Pass (x + x.mH) / 2 if that "
            "is what you mean."
        )
    return part


class _MatrixFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        x: Tensor, spectrum: Spectrum, name: str | None, is_root: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        if is_root:
            values, vectors = eigh_of_square(x)
        elif name is None or isinstance(spectrum, Exp):
            values, vectors = recall(x) or eigh(_hermitian_part(x, spectrum, name))
        else:
            values, vectors = graded_eigh(_hermitian_part(x, spectrum, name))
        checked = name is not None and not torch.compiler.is_compiling()
        if checked and (flags := spectrum.outside(values)) is not None:
            refuse_indefinite(x, flags, str(name))
        return product(vectors * spectrum.value(values).unsqueeze(-2), vectors.mH), values, vectors

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.spectrum, ctx.is_root = inputs[1], inputs[3]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[1], output[2])
        ctx.save_for_backward(inputs[0], output[1], output[2])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        x, values, vectors = ctx.saved_tensors
        if gradients[0] is None:
            return None, None, None, None
        with without_autocast(x.device):
            right = vectors.mH
            if ctx.is_root:
                # The product vectorsᴴ·x would lose the small singular values.
                vectors, singular, right = torch.linalg.svd(x.detach())
                right = 2 * singular.unsqueeze(-1) * right
            weighed = ctx.spectrum.weigh(congruence(vectors.mH, hermitian(gradients[0])), values)
            return first_order(product(product(vectors, weighed), right), x), None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        return _MatrixFunction.apply(args[0].movedim(in_dims[0], 0), *args[1:]), (0, 0, 0)


# ``apply`` asks for this at every call, and finding it takes as long as a small decomposition.
vars(_MatrixFunction.forward)["__signature__"] = inspect.signature(_MatrixFunction.forward)


def decomposed_function(
    x: Tensor, spectrum: Spectrum, name: str | None = None, is_root: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """f(x), and the eigenvalues and eigenvectors of x; or of x·xᴴ, if x ``is_root``."""
    with without_autocast(x.device):
        if not can_branch(x) or (x.requires_grad and torch.is_grad_enabled()):
            return _MatrixFunction.apply(x, spectrum, name, is_root)
        # On one small matrix, ``apply`` costs more than the mathematics.
        return _MatrixFunction.forward(x, spectrum, name, is_root)


def matrix_function(x: Tensor, spectrum: Spectrum, name: str | None = None) -> Tensor:
    """f of the Hermitian part of x. With a ``name``, bad input raises an error that uses it."""
    if isinstance(spectrum, Exp) and series.applies(x):
        with without_autocast(x.device):
            result = series.exponential(_hermitian_part(x, spectrum, name))
        if result is not None:
            return result
    return decomposed_function(x, spectrum, name)[0]


def _checked(x: Any, spectrum: Spectrum) -> Tensor:
    x = as_tensor(x, "x")
    require_square(x.shape, "x")
    return matrix_function(x, spectrum, "x")


def logm(x: Tensor) -> Tensor:
    """The logarithm of positive definite matrices ``(..., p, p)``."""
    return _checked(x, Log())


def expm(x: Tensor) -> Tensor:
    """The exponential of Hermitian matrices ``(..., p, p)``."""
    return _checked(x, Exp())


def sqrtm(x: Tensor) -> Tensor:
    """The Hermitian square root of positive semidefinite matrices ``(..., p, p)``."""
    return _checked(x, Power(0.5))


def invsqrtm(x: Tensor) -> Tensor:
    """The Hermitian inverse square root of positive definite matrices ``(..., p, p)``."""
    return _checked(x, Power(-0.5))


def powm(x: Tensor, exponent: float | Tensor) -> Tensor:
    """A real power of positive definite matrices ``(..., p, p)``.

    A tensor ``exponent`` broadcasts against the batch and is differentiable, at the cost of a
    second decomposition.
    """
    if not isinstance(exponent, Tensor):
        return _checked(x, Power(float(exponent)))
    logarithm = logm(x)
    exponent = as_companion(exponent, "exponent", logarithm.dtype.to_real(), logarithm.device)
    return matrix_function(logarithm * exponent[..., None, None], Exp())


def floor_eigenvalues(x: Tensor, threshold: float) -> Tensor:
    """Raise each eigenvalue to at least ``threshold`` times the matrix's mean eigenvalue."""
    spectrum = Floor(threshold)
    if can_branch(x):
        if not all_finite(x):
            require_finite(x, "The input")
        # Nothing changes where x − floor·I has a Cholesky factor, which is far cheaper to find.
        flat = hermitian(x).reshape(-1, *x.shape[-2:])
        margin = add_identity(flat.detach(), diagonal(flat.detach()).abs().mean(-1) * -threshold)
        (low,) = indefinite(margin).nonzero(as_tuple=True)
        if not len(low):
            return flat.view(x.shape)
        if 2 * len(low) <= len(flat):
            return flat.index_copy(0, low, matrix_function(flat[low], spectrum)).view(x.shape)
    result, values, vectors = decomposed_function(x, spectrum)
    remember(result, spectrum.value(values), vectors)
    return result
