"""Cholesky factors and their inverses."""

import functools

import torch
from torch import Tensor

from ..errors import InputError, first
from . import small
from .basics import all_finite, can_branch, diagonal, hermitian, identity_like
from .fusion import fused
from .symbols import Symbol
from .threads import across_threads, thread_count

_CHOLESKY_GRAIN = 2**16
_INVERSE_GRAIN = 2**14


@fused(2)
def cholesky(x: Tensor) -> Tensor:
    """The lower factor, without waiting for the device. See ``failed``."""
    if isinstance(x, Symbol):
        return x.cholesky()
    if small.applies(x) and not x.requires_grad:
        return small.cholesky(x)
    factor, info = across_threads(torch.linalg.cholesky_ex, x, _CHOLESKY_GRAIN)
    if can_branch(x) and not info.any():
        return factor
    flags = info.bool()[..., None, None]
    if x.requires_grad:
        return factor.masked_fill(flags, torch.nan)
    factor[..., -1:, -1:].masked_fill_(flags, torch.nan)
    return factor


def failed(factor: Tensor) -> Tensor:
    """Where ``cholesky`` met a matrix that is not finite and positive definite."""
    return ~diagonal(factor).sum(-1).isfinite()


def refuse_indefinite(x: Tensor, flags: Tensor, name: str) -> None:
    """Raise for the first flagged matrix, telling NaN from a lack of positivity."""
    if not flags.any():
        return
    require_finite(x, name)
    raise InputError(
        f"{first(name, flags)} is not positive definite in {x.dtype}. If its rank is low, drop "
        "the redundant channels or shrink it toward the identity; if it is only ill-conditioned, "
        "use double precision."
    )


def require_finite(x: Tensor, name: str) -> None:
    flags = ~x.isfinite().flatten(-2).all(-1)
    if flags.any():
        raise InputError(f"{first(name, flags)} holds NaN or infinity. Remove or repair it.")


@fused(2)
def checked_cholesky(x: Tensor, name: str) -> Tensor:
    factor = cholesky(x)
    refuse_failures(x, factor, name)
    return factor


def refuse_failures(x: Tensor, result: Tensor, name: str) -> None:
    """Raise where a factor or function of x has ``failed``."""
    if not all_finite(diagonal(result)):
        refuse_indefinite(x, failed(result.detach()), name)


def _invert_from_the_right(factor: Tensor) -> tuple[Tensor]:
    identity = identity_like(factor)
    return (torch.linalg.solve_triangular(factor.mT, identity, upper=True, left=False).mT,)


@fused(2)
def invert_lower(factor: Tensor) -> Tensor:
    if isinstance(factor, Symbol):
        return factor.invert_lower()
    if small.applies(factor) and not factor.requires_grad:
        return small.invert_lower(factor)
    if thread_count(factor, _INVERSE_GRAIN) > 1:
        # Twice as fast as from the left on one thread, but far slower if LAPACK threads it.
        return across_threads(_invert_from_the_right, factor, _INVERSE_GRAIN)[0]
    return torch.linalg.solve_triangular(factor, identity_like(factor), upper=False)


@fused(2)
def whitener(x: Tensor) -> Tensor:
    """The lower triangular w with w·x·wᴴ = I."""
    return invert_lower(cholesky(x))


def orthonormalize(x: Tensor) -> Tensor:
    """The Q of a QR factorization with positive R, for columns that are far from dependent."""
    factor = torch.linalg.cholesky_ex(x.mH @ x).L
    return torch.linalg.solve_triangular(factor.mH, x, upper=True, left=False)


@functools.lru_cache(maxsize=8)
def _half_mask(p: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """1 below the diagonal and ½ on it."""
    return torch.ones(p, p, dtype=dtype, device=device).tril_().fill_diagonal_(0.5)


def nudge(inverse_factor: Tensor, change: Tensor) -> Tensor:
    """To first order, the ``whitener`` after the whitened matrix moves from I to I + change."""
    lower = _half_mask(change.shape[-1], change.dtype, change.device)
    return torch.baddbmm(inverse_factor, change * lower, inverse_factor, alpha=-1)


def nudge_adjoint(inverse_factor: Tensor, cotangent: Tensor) -> Tensor:
    """From the cotangent of ``nudge``'s result to that of its change."""
    lower = _half_mask(cotangent.shape[-1], cotangent.dtype, cotangent.device)
    return cotangent.bmm(inverse_factor.mH).mul_(lower).neg_()


@fused(2)
def unwhiten(inverse_factor: Tensor) -> Tensor:
    """The matrix that has this ``whitener``."""
    factor = invert_lower(inverse_factor)
    return hermitian(factor @ factor.mH)
