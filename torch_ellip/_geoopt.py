"""geoopt, imported without TorchScript: torch 2.16 has none, and geoopt 0.5.1 asks for it."""

import warnings
from unittest.mock import patch

# Its imports add warning filters.
with warnings.catch_warnings(), patch("torch.jit.script", lambda function: function, create=True):
    from geoopt import Manifold, ManifoldParameter, ManifoldTensor, ProductManifold
    from geoopt.optim import RiemannianAdam
    from geoopt.utils import size2shape

__all__ = [
    "Manifold",
    "ManifoldParameter",
    "ManifoldTensor",
    "ProductManifold",
    "RiemannianAdam",
    "size2shape",
]
