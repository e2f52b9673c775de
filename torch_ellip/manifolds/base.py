"""What this package's manifolds add to geoopt's."""

from typing import Any

import torch
from torch import Tensor

from .._geoopt import Manifold, ManifoldTensor, size2shape
from .._typing import Device
from ..linalg.basics import safe_sqrt

Verdict = tuple[bool, str | None]


def verdict(ok: Tensor, reason: str) -> Verdict:
    return (True, None) if ok.all() else (False, reason)


class BaseManifold(Manifold):
    """Norms and distances whose gradient at zero is zero, geodesics, and random points."""

    reversible = False

    def norm(self, x: Tensor, u: Tensor, *, keepdim: bool = False) -> Tensor:
        return safe_sqrt(self.inner(x, u, keepdim=keepdim))

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.inner(x, self.logmap(x, y), keepdim=keepdim)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return safe_sqrt(self.dist2(x, y, keepdim=keepdim))

    def geodesic(self, t: float | Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The point a fraction ``t`` of the way from x to y. A tensor t has the batch's shape."""
        if isinstance(t, Tensor):
            t = t.to(x.device).view(t.shape + (1,) * self.ndim)
        return self.expmap(x, t * self.logmap(x, y))

    def _from_normal(self, noise: Tensor) -> Tensor:
        raise NotImplementedError

    def random(self, *size: Any, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
        """A random point of the given shape, as a ``geoopt.ManifoldTensor``."""
        shape = size2shape(*size)
        self._assert_check_shape(shape, "x")
        noise = torch.randn(shape, dtype=dtype, device=device)
        return ManifoldTensor(self._from_normal(noise), manifold=self)

    def _reduce(self, values: Tensor, keepdim: bool) -> Tensor:
        return values.sum(tuple(range(-self.ndim, 0)), keepdim) if self.ndim else values
