"""Short formulas on batches of real or complex matrices."""

import cmath
import itertools
import os
from typing import cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .symbols import Symbol

# Tests switch this off, to take the paths of a GPU without one.
_CPU_BRANCHES = True
# Programs turn Numba off to debug their own code, and the kernels cannot run as Python.
_NUMBA_COMPILES = os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def is_observed() -> bool:
    """Whether anything records or transforms torch's operations, and would miss a shortcut."""
    return is_traced() or is_in_torch_dispatch_mode() or torch.jit.is_tracing()


def can_branch(x: Tensor) -> bool:
    """Whether to choose a path by x's values: that would stall a GPU, and cannot be traced."""
    return _CPU_BRANCHES and x.is_cpu and not is_traced()


def might_be_any(flags: Tensor) -> bool:
    """Whether to do what only flagged elements need. A GPU does it sooner than it could answer."""
    return not can_branch(flags) or bool(flags.any())


def can_compile(device: torch.device) -> bool:
    """Whether kernels serve this device."""
    return _CPU_BRANCHES and device.type == "cpu" and _NUMBA_COMPILES


def all_finite(x: Tensor) -> bool:
    """A quick screen: a sum meets every NaN and infinity, though it can also overflow."""
    if isinstance(x, Symbol):
        return not (~x.sum(tuple(range(-x.ndim, 0))).isfinite()).any()
    return cmath.isfinite(x.detach().sum().item())


def field_size(x: Tensor) -> int:
    """The c of the formulas: real numbers per entry."""
    return 2 if x.is_complex() else 1


def hermitian_dimension(x: Tensor) -> int:
    """The free real numbers in a Hermitian matrix of this size and field."""
    p = x.shape[-1]
    return p + field_size(x) * p * (p - 1) // 2


def hermitian(x: Tensor) -> Tensor:
    return x.hermitian() if isinstance(x, Symbol) else (x + x.mH).mul_(0.5)


def known_hermitian(product: Tensor) -> Tensor:
    """Mark a product that is Hermitian but for rounding, so that a kernel computes half of it."""
    return product.known_hermitian() if isinstance(product, Symbol) else product


def diagonal(x: Tensor) -> Tensor:
    """The real part of the diagonal."""
    entries = x.diagonal(0, -2, -1)
    return entries.real if x.is_complex() else entries


def trace(x: Tensor) -> Tensor:
    return diagonal(x).sum(-1)


def identity_like(x: Tensor) -> Tensor:
    if isinstance(x, Symbol):
        return x.banded(0, 1, 0)
    return torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def add_identity(x: Tensor, amount: Tensor) -> Tensor:
    """x + amount·I, with one amount per matrix."""
    return torch.addcmul(x, amount[..., None, None], identity_like(x))


def traceless(x: Tensor) -> Tensor:
    return add_identity(x, trace(x) / -x.shape[-1])


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. On small matrices, the general operator spends most of its time on broadcasting."""
    return a.bmm(b) if a.ndim == 3 == b.ndim and a.shape[0] == b.shape[0] else a @ b


def congruence(factor: Tensor, x: Tensor) -> Tensor:
    """factor · x · factorᴴ."""
    return product(product(factor, x), factor.mH)


def gram(x: Tensor) -> Tensor:
    """xᴴ·x. Of a whitener, that is the inverse of the matrix that it whitens."""
    return known_hermitian(product(x.mH, x))


def hermitian_congruence(factor: Tensor, x: Tensor) -> Tensor:
    """The Hermitian part of the ``congruence``."""
    if isinstance(x, Symbol):
        return congruence(factor, hermitian(x)).known_hermitian()
    return hermitian(congruence(factor, x))


def shrink(x: Tensor, amount: Tensor) -> Tensor:
    """Move toward the multiple of the identity that has the same trace."""
    return add_identity(x * (1 - amount[..., None, None]), amount * trace(x) / x.shape[-1])


def exactly_centred(x: Tensor, dim: int) -> Tensor:
    """x less its mean. A constant gives exactly 0, which the mean's rounding alone would not."""
    mean = x.mean(dim, keepdim=True)
    gap = (x.narrow(dim, 0, 1) - mean).detach()
    return x - (mean + gap * (gap.abs() <= 8 * torch.finfo(x.dtype).eps * mean.abs()))


def real_view(x: Tensor) -> Tensor:
    """Interleave real and imaginary parts along the last axis."""
    return torch.view_as_real(x.resolve_conj()).flatten(-2) if x.is_complex() else x


def field_view(x: Tensor, is_complex: bool) -> Tensor:
    """Undo ``real_view``."""
    if not is_complex:
        return x
    pairs = x.unflatten(-1, (x.shape[-1] // 2, 2))
    return torch.complex(pairs[..., 0], pairs[..., 1])


def real_entries(x: Tensor) -> Tensor:
    """Matrices as real vectors whose dot product is Re tr(a·bᴴ)."""
    return real_view(x.flatten(-2))


def real_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Re(conj(a)·b), elementwise."""
    if not (a.is_complex() or b.is_complex()):
        return torch.mul(a, b, out=out)
    product = torch.mul(a.real, b.real, out=out)
    both = a.is_complex() and b.is_complex()
    return torch.addcmul(product, a.imag, b.imag, out=out) if both else product


def frobenius_inner(a: Tensor, b: Tensor) -> Tensor:
    return real_product(a, b).sum((-2, -1))


def largest_entry(x: Tensor) -> Tensor:
    """The size of the largest real or imaginary part."""
    sizes = torch.maximum(x.real.abs(), x.imag.abs()) if x.is_complex() else x.abs()
    return sizes.amax((-2, -1))


def scaled(x: Tensor, factor: Tensor) -> Tensor:
    """x·factor, where a NaN in x does not reach the factor's gradient."""
    gaps = x.isnan()
    return (x.masked_fill(gaps, 0) * factor).masked_fill(gaps, torch.nan)


def safe_sqrt(x: Tensor) -> Tensor:
    """The square root, with gradient 0 at 0, as a norm needs."""
    if not x.requires_grad:
        return x.sqrt()
    zero = x == 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def factor_logdet(factor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """log det(factor · factorᴴ) for a triangular factor with a positive diagonal."""
    return 2 * diagonal(factor).to(dtype).log().sum(-1)


def vectorize(x: Tensor) -> Tensor:
    """The independent real entries of Hermitian matrices, scaled to keep the Frobenius norm."""
    p = x.shape[-1]
    rows, columns = torch.triu_indices(p, p, 1, device=x.device)
    upper = x.flatten(-2).index_select(-1, rows * p + columns)
    return torch.cat([diagonal(x), real_view(upper) * 2**0.5], -1)


def upper_triangle(on: Tensor, above: Tensor) -> Tensor:
    """The triangular matrices with this diagonal, and these entries above it by rows."""
    p = on.shape[-1]
    if isinstance(on, Symbol):
        numbers = itertools.count()
        entries = [next(numbers) if j > i else -1 for i in range(p) for j in range(p)]
        return (cast(Symbol, above).take(entries, (p, p)) + on.diag_embed()).known_upper()
    rows, columns = torch.triu_indices(p, p, 1, device=on.device)
    flat = above.new_zeros((*on.shape[:-1], p * p))
    flat[..., rows * p + columns], flat[..., :: p + 1] = above, on.to(above.dtype)
    return flat.unflatten(-1, (p, p))


def unvectorize(vectors: Tensor, like: Tensor) -> Tensor:
    """Undo ``vectorize``, for matrices of this size and field."""
    p = like.shape[-1]
    above = field_view(vectors[..., p:] * 2**0.5, like.is_complex())
    return hermitian(upper_triangle(vectors[..., :p], above))


def unpack_hermitian(entries: Tensor, like: Tensor) -> Tensor:
    """The Hermitian part of the matrices whose ``real_entries`` are given."""
    return hermitian(field_view(entries, like.is_complex()).view(like.shape))


def apply_to_rows(matrix: Tensor, vectors: Tensor) -> Tensor:
    """matrix · v for each vector (..., p), as one product if they share the matrix."""
    if matrix.ndim == 2:
        return vectors @ matrix.mT
    return torch.einsum("...ij,...j->...i", matrix, vectors)


def row_products(a: Tensor, b: Tensor) -> Tensor:
    """The dot products of real rows, which broadcast without being copied."""
    return a @ b if b.ndim == 1 else torch.einsum("...i,...i->...", a, b)


def squared_norm(vectors: Tensor) -> Tensor:
    return real_view(vectors).square().sum(-1)


def real_embedding(x: Tensor) -> Tensor:
    """The real matrix that acts on ``real_view(v)`` as x acts on v."""
    if not x.is_complex():
        return x
    rows = x.conj().resolve_conj()
    return torch.stack([real_view(rows), real_view(rows * 1j)], -2).flatten(-3, -2)


def from_real_gram(gram: Tensor, is_complex: bool) -> Tensor:
    """Σ v·vᴴ from the same sum over ``real_view(v)``."""
    if not is_complex:
        return gram
    real = gram[..., ::2, ::2] + gram[..., 1::2, 1::2]
    return torch.complex(real, gram[..., 1::2, ::2] - gram[..., ::2, 1::2])
