"""The elliptical Wishart distribution."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from .._arrays import as_companion, broadcast_shapes
from .._precision import full_precision
from ..errors import InputError
from ..families import DensityGenerator, Gaussian
from ..families.base import Parameter, above, require_density
from ..families.law import gamma_law, log_gamma_entropy, standard_normal
from ..linalg.basics import (
    diagonal,
    field_size,
    gram,
    hermitian,
    product,
    real_entries,
    real_product,
    row_products,
    upper_triangle,
)
from ..linalg.defects import factorize
from ..linalg.factor import invert_lower
from ..linalg.fusion import fused
from .base import ScatterDistribution, relative_trace, require_comparable
from .constraints import PositiveDefiniteMatrices
from .densities import bartlett_shapes, determinant_power, wishart_constant


@fused(2, 1, 1, 0)
def _bartlett(factor: Tensor, roots: Tensor, noise: Tensor, radius: Tensor | None) -> Tensor:
    """The draw whose triangle has these ``roots`` on its diagonal, and whose q is radius²."""
    root = product(upper_triangle(roots, noise), factor.mH)
    if radius is not None:
        current = field_size(factor) * (roots.square().sum(-1) + real_product(noise, noise).sum(-1))
        root = root * (radius * current.rsqrt())[..., None, None]
    draw, limits = hermitian(gram(root)), torch.finfo(factor.dtype)
    # Rounding would leave a nearly singular draw indefinite, and log_prob would refuse it.
    lift = diagonal(draw) * (2 * (1 + draw.shape[-1] ** 0.5) * limits.eps) + limits.tiny
    return draw + torch.diag_embed(lift)


@fused(2)
def _pivots(value: Tensor, validate: bool) -> Tensor:
    return diagonal(factorize(value, "value", validate))


@fused(2)
def _precision(factor: Tensor) -> Tensor:
    return gram(invert_lower(factor))


class EllipticalWishart(ScatterDistribution):
    """Sums of n outer products, with density ∝ |Σ|^(−cn/2)·|S|^(c(n−p+1)/2−1)·h(c·tr(Σ⁻¹S)).

    Args:
        n: degrees of freedom, any real above p − 1.
        center: Σ, of shape ``(..., p, p)``. Its dtype makes c 1 (real) or 2 (complex).
        family: with ``Gaussian()`` this is ``torch.distributions.Wishart(n, center)``.

    A mean or mode that does not exist is NaN. A variance is then infinite, or NaN with the mean.

    Example:
        >>> law = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5))
        >>> law.log_prob(law.sample((7,))).shape
        torch.Size([7])

    Reference:
        I. Ayadi, F. Bouchard and F. Pascal, "Elliptical Wishart distribution: maximum likelihood
        estimator from information geometry", ICASSP 2023.
    """

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"n": constraints.greater_than(self._p - 1), "center": self.support}

    @constraints.dependent_property(is_discrete=False, event_dim=2)
    def support(self) -> constraints.Constraint:
        return PositiveDefiniteMatrices(self._c == 2)

    def __init__(
        self,
        n: Parameter,
        center: Tensor,
        family: DensityGenerator = Gaussian(),
        validate_args: bool | None = None,
    ) -> None:
        self._set_matrix(center, "center", validate_args)
        self.family = require_density(family, "EllipticalWishart")
        p, device = self._p, self._matrix.device
        if n is None:
            raise InputError(
                "EllipticalWishart needs n. Take fit.n from fit_wishart(S, None, ...)."
            )
        if self._validate_args:
            above(n, p - 1, "n", f"greater than p − 1 = {p - 1}")
        self._n = as_companion(n, "n", torch.float64, device)
        shapes = {name: tuple(getattr(v, "shape", ())) for name, v in family.parameters().items()}
        batch = broadcast_shapes(center=self._matrix.shape[:-2], n=self._n.shape, **shapes)
        self._set_shapes(batch, (p, p))
        family.for_field(self._c, self._d)
        self._is_fixed &= isinstance(n, int | float)

    def _constants(self) -> tuple[Tensor, Tensor, Tensor, DensityGenerator]:
        """Of the log-density: its constant, its slope in log det S, d and the family."""
        p, c, n, family = self._p, self._c, self._n, self._family
        constant = wishart_constant(family, n, p, c) - c / 2 * n * self._logdet
        return constant, determinant_power(n, p, c), self._d, family

    @property
    def n(self) -> Tensor:
        return self._broadcast(self._narrow(self._n), 0)

    @property
    def center(self) -> Tensor:
        return self._broadcast(self._matrix, 2)

    @property
    def _d(self) -> Tensor:
        return self._c * self._p * self._n

    @property
    def _family(self) -> DensityGenerator:
        return self.family.in_double(self._matrix.device)

    def _times(self, factor: Tensor, matrix: Tensor) -> Tensor:
        return self._broadcast(self._narrow(factor)[..., None, None] * matrix, 2)

    def _relative_moment(self, order: int) -> Tensor:
        """E[Q^order] over that of χ²(d)."""
        d = self._d
        return self._family.law(d).moment(order) / (d if order == 1 else d * (d + 2))

    @property
    def mean(self) -> Tensor:
        return self._times(
            self._n * self._relative_moment(1).nan_to_num(posinf=math.nan), self._matrix
        )

    @property
    def variance(self) -> Tensor:
        """E|Sᵢⱼ − E Sᵢⱼ|² for each entry."""
        first, second = self._relative_moment(1), self._relative_moment(2)
        squares = real_product(self._matrix, self._matrix)
        variances = diagonal(self._matrix)
        wishart = variances.unsqueeze(-1) * variances.unsqueeze(-2) + (2 - self._c) * squares
        value = self._times(second * self._n, wishart)
        value = value + self._times((second - first.square()) * self._n.square(), squares)
        return value.masked_fill((second.isinf() & first.isfinite())[..., None, None], math.inf)

    @property
    def mode(self) -> Tensor:
        power = determinant_power(self._n, self._p, self._c)
        q = self._family.law(self._d).peak(2 * self._p * power)
        return self._times(q.masked_fill(power <= 0, math.nan) / (self._c * self._p), self._matrix)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draws by Bartlett's factor, at a cost that does not grow with n."""
        shape = torch.Size(sample_shape) + self.batch_shape
        p, c, like = self._p, self._c, self._factor
        law = self._once("squares", lambda: gamma_law(bartlett_shapes(self._n, p, c), c / 2))
        own = (*shape, p)
        squares = law.rsample(own[:-1]) if not self._n.ndim else law.expand(own).rsample()
        noise, radius = standard_normal((*shape, p * (p - 1) // 2), like), None
        if type(self.family) is not Gaussian:
            radius = self._once("radius", lambda: self._family.law(self._d)).rsample(shape)
            radius = self._narrow(radius.sqrt())
        # Roots are taken in double precision: the squares can leave the range of single.
        roots = self._narrow(squares.sqrt()).clamp_min(torch.finfo(like.dtype).tiny ** 0.5)
        return _bartlett(like, roots, noise, radius)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._value(value)
        constant, power, d, family = self._once("density", self._constants)
        dtype, pivots = value.dtype, _pivots(value, self._validate_args)
        precision = self._once(
            dtype, lambda: real_entries(_precision(self._factor.to(dtype))) * self._c
        )
        with full_precision(value.device):
            q = row_products(real_entries(value), precision).double()
        total = constant.addcmul(power, pivots.double().log().sum(-1), value=2)
        return self._log_prob(total + family.log_h(q, d), value)

    def _departures(self) -> tuple[Tensor, Tensor]:
        """The entropy and the mean of log Q, less those of the Wishart's."""
        own, plain = self._family.law(self._d), Gaussian().law(self._d)
        return own.entropy_of_log() - plain.entropy_of_log(), own.mean_log() - plain.mean_log()

    def _entropy(self) -> Tensor:
        """In terms that stay of the order of log n, where the usual ones cancel."""
        p, c = self._p, self._c
        shapes, exponent = bartlett_shapes(self._n, p, c), c * (p - 1) / 2 + 1
        lacks = c / 2 * torch.arange(p, dtype=shapes.dtype, device=shapes.device)
        terms = log_gamma_entropy(shapes) + (exponent - lacks) * shapes.digamma() + lacks
        entropy, level = self._departures()
        logdet = self._logdet + p * (math.log(2 / c) + level)
        return terms.sum(-1) + c * p * (p - 1) / 4 * math.log(math.pi) + exponent * logdet + entropy

    def entropy(self) -> Tensor:
        return self._log_prob(self._once("entropy", self._entropy), self._matrix)


@register_kl(EllipticalWishart, EllipticalWishart)
def _divergence(first: EllipticalWishart, second: EllipticalWishart) -> Tensor:
    """From any family to the Wishart, of any n."""
    require_comparable(first, second)
    p, c, (spread, _) = first._p, first._c, relative_trace(first, second)
    own, other = (bartlett_shapes(x._n, p, c) for x in (first, second))
    entropy, level = first._departures()
    found = (other.lgamma() - own.lgamma() + (own - other) * own.digamma()).sum(-1) - entropy
    found = found + c / 2 * first._n * (first._relative_moment(1) * spread - p)
    found = found - c / 2 * second._n * (first._logdet - second._logdet + p * level)
    return second._log_prob(first._log_prob(found, found), first._matrix)
