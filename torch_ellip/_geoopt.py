"""geoopt, imported without the TorchScript deprecation warnings that its import emits."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message=r".*torch\.jit\.script.*")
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
