"""The elliptical Wishart distribution."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from .._arrays import as_companion, broadcast_shapes, without_autocast
from ..errors import InputError
from ..families import DensityGenerator, Gaussian
from ..families.base import Parameter, above, require_density
from ..families.law import standard_gamma, standard_normal
from ..linalg.basics import diagonal, factor_logdet, hermitian, real_entries, real_product
from .base import ScatterDistribution
from .constraints import factorize, positive_definite
from .densities import bartlett_shapes, determinant_power, wishart_constant


class EllipticalWishart(ScatterDistribution):
    """Sums of n outer products, with density ∝ |Σ|^(−cn/2)·|S|^(c(n−p+1)/2−1)·h(c·tr(Σ⁻¹S)).

    Args:
        n: degrees of freedom, any real above p − 1.
        center: Σ, of shape ``(..., p, p)``. Its dtype makes c 1 (real) or 2 (complex).
        family: with ``Gaussian()`` this is ``torch.distributions.Wishart(n, center)``.

    A mean or mode that does not exist is NaN. A variance is then infinite, or NaN with the mean.
    """

    arg_constraints = {  # noqa: RUF012
        "n": constraints.dependent(is_discrete=False, event_dim=0),
        "center": positive_definite,
    }
    support = positive_definite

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
        squares = standard_gamma(bartlett_shapes(self._n, p, c), torch.Size((*shape, p))) * (2 / c)
        rows, columns = torch.triu_indices(p, p, 1, device=like.device)
        noise = standard_normal((*shape, len(rows)), like)
        entries = like.new_zeros((*shape, p * p))
        entries[..., rows * p + columns] = noise
        entries[..., :: p + 1] = squares.sqrt().to(like.dtype)
        upper = entries.view(*shape, p, p)
        if type(self.family) is not Gaussian:
            radius = self._family.law(self._d).rsample(shape)
            current = c * (squares.sum(-1) + real_product(noise, noise).sum(-1))
            upper = upper * self._narrow((radius / current).sqrt())[..., None, None]
        with without_autocast(like.device):
            root = upper @ like.mH
            return hermitian(root.mH @ root)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._value(value)
        p, c, n, family = self._p, self._c, self._n, self._family
        with without_autocast(value.device):
            logdet = factor_logdet(factorize(value, "value", self._validate_args), torch.float64)
            whitener = self._whitener.to(value.dtype)
            precision = real_entries(whitener.mH @ whitener)
            q = c * torch.einsum("...i,...i->...", real_entries(value), precision).double()
        constant = wishart_constant(family, n, p, c) - c / 2 * n * self._logdet
        total = constant + determinant_power(n, p, c) * logdet + family.log_h(q, self._d)
        return self._log_prob(total, value)

    def entropy(self) -> Tensor:
        p, c, n, family = self._p, self._c, self._n, self._family
        law = family.law(self._d)
        direction = bartlett_shapes(n, p, c).digamma().sum(-1) - p * (self._d / 2).digamma()
        mean_logdet = self._logdet + p * (law.mean_log() - math.log(c)) + direction
        constant = wishart_constant(family, n, p, c) - c / 2 * n * self._logdet
        total = constant + determinant_power(n, p, c) * mean_logdet + law.mean_log_h()
        return self._log_prob(-total, self._matrix)
