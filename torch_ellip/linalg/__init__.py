"""Batched, differentiable functions of real symmetric and complex Hermitian matrices."""

from .functions import expm, invsqrtm, logm, powm, sqrtm

__all__ = ["expm", "invsqrtm", "logm", "powm", "sqrtm"]
