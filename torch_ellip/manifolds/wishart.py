"""The Fisher geometry of the elliptical Wishart centre."""

import torch
from torch import Tensor

from ..families import DensityGenerator, Gaussian
from ..families.base import Parameter, above, describe, require_density
from ..linalg.basics import field_size
from .positive_definite import PositiveDefinite, Weight


def relative_fisher_weights(family: DensityGenerator, d: Tensor) -> tuple[Tensor, Tensor]:
    """α and α + pβ, over the Wishart's cn/2."""
    fisher = family.law(d).fisher()
    return (d + 2 * fisher) / (d + 2), fisher


class EllipticalWishartManifold(PositiveDefinite):
    """Centres of ``EllipticalWishart(n, ·, family)``, with the Fisher metric of one matrix.

    ⟨u, v⟩ = α·tr(x⁻¹·u·x⁻¹·v) + β·tr(x⁻¹·u)·tr(x⁻¹·v). The point gives p and the field.
    Tensor parameters broadcast against the batch, and are differentiable.

    Example:
        >>> manifold = te.manifolds.EllipticalWishartManifold(8, te.Gaussian())
        >>> manifold.inner(torch.eye(2), torch.eye(2))  # n/2 times the trace
        tensor(8.)

    Reference:
        I. Ayadi, F. Bouchard and F. Pascal, "Elliptical Wishart distribution: maximum likelihood
        estimator from information geometry", ICASSP 2023.
    """

    name = "EllipticalWishart"

    def __init__(self, n: Parameter, family: DensityGenerator = Gaussian()) -> None:
        super().__init__()
        self.n = above(n, 0, "n", "positive")
        self.family = require_density(family, "The Fisher metric")
        self._known_weights: dict[tuple[int, int], tuple[float, float]] = {}

    def metric_weights(self, x: Tensor) -> tuple[Weight, Weight]:
        c, p = field_size(x), x.shape[-1]
        if (c, p) in self._known_weights:
            return self._known_weights[c, p]
        n = torch.as_tensor(self.n, dtype=torch.float64, device=x.device)
        family = self.family.in_double(x.device).for_field(c, c * n * p)
        shape, scale = (c * n / 2 * weight for weight in relative_fisher_weights(family, c * n * p))
        settings = (self.n, *vars(self.family).values())
        if all(isinstance(value, int | float) for value in settings):
            self._known_weights[c, p] = float(shape), float(scale)
            return self._known_weights[c, p]
        return shape.to(x.dtype.to_real()), scale.to(x.dtype.to_real())

    def coefficients(self, x: Tensor) -> tuple[Weight, Weight]:
        """α and β at a point of this size and field. For α + pβ use ``metric_weights``."""
        shape, scale = self.metric_weights(x)
        return shape, (scale - shape) / x.shape[-1]

    def extra_repr(self) -> str:
        return f"n={describe(self.n)}, family={self.family}"
