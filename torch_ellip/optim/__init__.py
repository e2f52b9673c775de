"""Optimizers on manifolds."""

from .riemannian_cg import RiemannianCG

__all__ = ["RiemannianCG"]
