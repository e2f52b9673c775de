"""Optimizers on manifolds. ``RiemannianAdam`` is geoopt's."""

from .._geoopt import RiemannianAdam
from .riemannian_cg import RiemannianCG

__all__ = ["RiemannianAdam", "RiemannianCG"]
