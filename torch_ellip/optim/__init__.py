"""Optimizers on manifolds."""

from .._geoopt import RiemannianAdam
from .riemannian_cg import RiemannianCG

__all__ = ["RiemannianAdam", "RiemannianCG"]
