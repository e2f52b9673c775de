"""The Student t family."""

import math
from typing import Any, Self

import scipy.special
import torch
from torch import Tensor

from ..kernels import formulas
from .base import Coordinate, DensityGenerator, Parameter, above
from .law import RadialLaw, log_gamma_entropy, log_gamma_ratio, standard_gamma

# The bounds on log(1 + d/ν), in which the likelihood is regular at the Gaussian limit.
LOG_TAILS = Coordinate(1.0, 1e-5, 20.0, can_collapse=True)


class StudentT(DensityGenerator):
    """h(q) = (1 + q/ν)^(−(ν+d)/2), with weights (ν+d)/(ν+q).

    ``nu`` is positive, or None to estimate it. An estimate stops at 100,000·d, which is the
    Gaussian limit. With a free location it stays above about 1.5·d/n, since below d/(n − 1) the
    likelihood has no maximum.

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> round(float(te.fit_elliptical(X, te.StudentT()).family.nu))
        3
    """

    closed_form = True
    parameter_names = positive_names = ("nu",)

    def __init__(self, nu: Parameter | None = None) -> None:
        self.nu = above(nu, 0, "nu", "positive (Gaussian() is the limit of a large nu)")

    def log_h(self, q: Tensor, d: Tensor) -> Tensor:
        return (self.nu + d) / -2 * torch.log1p(q / self.nu)

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        return formulas.student(q, d, self.nu)

    def _formula(self, d: Any) -> formulas.Formula:
        return formulas.Formula(formulas.STUDENT, (self.nu,))

    def typical(self, d: Tensor) -> Tensor:
        return d

    def for_field(self, c: int, d: Parameter) -> Self:
        # An optimizer may have moved a tensor since it was checked.
        above(self.nu, 0, "nu", "positive")
        return self

    def law(self, d: Tensor) -> RadialLaw:
        return BetaPrimeLaw(d / 2, self.in_double(d.device).nu / 2, d)

    def coordinates(self) -> list[Coordinate]:
        return [LOG_TAILS] if self.nu is None else []

    def at_coordinates(self, values: list[Tensor], d: Tensor) -> Self:
        return self.replace(nu=d / values[0].expm1()) if values else self


class BetaPrimeLaw(RadialLaw):
    """Q = s·Gamma(a)/Gamma(b), with s = b·d/a. Student's has a = d/2, b = ν/2 and s = ν."""

    def __init__(self, a: Tensor, b: Tensor, d: Tensor) -> None:
        self.a, self.b, self.d, self.scale = a, b, d, b * (d / a)

    def log_normalizer(self) -> Tensor:
        a = self.a
        return a.lgamma() + a * (self.d / a).log() - log_gamma_ratio(self.b, a)

    def fisher(self) -> Tensor:
        return 2 * self.a / self.d * self.b / (self.a + self.b + 1)

    def moment(self, order: float) -> Tensor:
        power, rest = self.d.new_full((), order), (self.b - order).clamp_min(1e-300)
        ratio = log_gamma_ratio(self.a, power) - log_gamma_ratio(rest, power)
        value = ratio.exp() * (self.b * self.d / rest) ** order
        return torch.where(self.b > order, value, torch.inf)

    def mean_log(self) -> Tensor:
        return self.scale.log() + self.a.digamma() - self.b.digamma()

    def mean_log_h(self) -> Tensor:
        a, b = self.a, self.b
        # The digammas cancel for a large b, where their series is exact.
        series = (a / b).log1p() + a / (2 * b * (a + b)) + (b**-2 - (a + b) ** -2) / 12
        tail = torch.where(b > 1e4, series, (a + b).digamma() - b.digamma())
        return (a - self.d / 2) * self.mean_log() - (a + b) * tail

    def entropy_of_log(self) -> Tensor:
        a, b = self.a, self.b
        return log_gamma_entropy(a) + log_gamma_entropy(b) - log_gamma_entropy(a + b)

    def peak(self, k: Tensor) -> Tensor:
        power = self.a + (k - self.d) / 2
        return (self.scale * power / (self.a + self.b - power)).masked_fill(power <= 0, math.nan)

    def rsample(self, shape: torch.Size) -> Tensor:
        return self.scale * standard_gamma(self.a, shape) / standard_gamma(self.b, shape)

    def survival(self, q: Tensor) -> Tensor:
        # torch has no incomplete beta function.
        arguments = self.b, self.a, self.scale / (self.scale + q)
        value = scipy.special.betainc(*(x.numpy(force=True) for x in arguments))
        return torch.as_tensor(value, device=q.device)
