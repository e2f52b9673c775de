"""The Student t family."""

import math
from typing import Any, Self

import scipy.special
import torch
from torch import Tensor

from ..kernels import formulas
from .base import Coordinate, DensityGenerator, Parameter, above
from .law import RadialLaw, standard_gamma

# The bounds on log(1 + d/ν), in which the likelihood is regular at the Gaussian limit.
LOG_TAILS = Coordinate(1.0, 1e-5, 20.0, can_collapse=True)


class StudentT(DensityGenerator):
    """h(q) = (1 + q/ν)^(−(ν+d)/2), with weights (ν+d)/(ν+q).

    ``nu`` is positive, or None to estimate it. An estimate stops at 100,000·d, which is the
    Gaussian limit. With a free location it stays above about 1.5·d/n, since below d/(n − 1) the
    likelihood has no maximum.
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
        return _StudentLaw(self.in_double(d.device).nu, d)

    def coordinates(self) -> list[Coordinate]:
        return [LOG_TAILS] if self.nu is None else []

    def at_coordinates(self, values: list[Tensor], d: Tensor) -> Self:
        return self.replace(nu=d / values[0].expm1()) if values else self


def _log_gamma_ratio(a: Tensor, b: Tensor) -> Tensor:
    """log Γ(a+b) − log Γ(a) − b·log a, by Stirling's series where the terms would cancel."""
    series = (a + b - 0.5) * (b / a).log1p() - b
    series = series - b / (12 * a * (a + b)) + (a**-3 - (a + b) ** -3) / 360
    return torch.where(a > 200, series, (a + b).lgamma() - a.lgamma() - b * a.log())


class _StudentLaw(RadialLaw):
    """Q = ν·χ²(d)/χ²(ν)."""

    def __init__(self, nu: Tensor, d: Tensor) -> None:
        self.nu, self.d = nu, d

    def log_normalizer(self) -> Tensor:
        half = self.d / 2
        return half.lgamma() + half * math.log(2) - _log_gamma_ratio(self.nu / 2, half)

    def fisher(self) -> Tensor:
        return self.nu / (self.nu + self.d + 2)

    def moment(self, order: float) -> Tensor:
        half, power = self.d / 2, self.d.new_full((), order)
        rest = (self.nu / 2 - order).clamp_min(1e-300)
        ratio = _log_gamma_ratio(half, power) - _log_gamma_ratio(rest, power)
        value = ratio.exp() * (self.nu * half / rest) ** order
        return torch.where(self.nu > 2 * order, value, torch.inf)

    def mean_log(self) -> Tensor:
        return self.nu.log() + (self.d / 2).digamma() - (self.nu / 2).digamma()

    def mean_log_h(self) -> Tensor:
        a, b = self.nu / 2, self.d / 2
        # The digammas cancel for a large ν, where their series is exact.
        series = (b / a).log1p() + b / (2 * a * (a + b)) + (a**-2 - (a + b) ** -2) / 12
        return -(a + b) * torch.where(a > 1e4, series, (a + b).digamma() - a.digamma())

    def peak(self, k: Tensor) -> Tensor:
        return k * self.nu / (self.nu + self.d - k)

    def rsample(self, shape: torch.Size) -> Tensor:
        return self.nu * standard_gamma(self.d / 2, shape) / standard_gamma(self.nu / 2, shape)

    def survival(self, q: Tensor) -> Tensor:
        # torch has no incomplete beta function.
        arguments = (self.nu / 2, self.d / 2, self.nu / (self.nu + q))
        value = scipy.special.betainc(*(x.numpy(force=True) for x in arguments))
        return torch.as_tensor(value, device=q.device)
