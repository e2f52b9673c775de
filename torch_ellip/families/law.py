"""The law of the quadratic form Q, and the standard draws from which laws are sampled."""

import math

import torch
from torch import Tensor


class RadialLaw:
    """The law with density proportional to h(Q)·Q^(d/2−1). Every result is float64."""

    d: Tensor

    def log_normalizer(self) -> Tensor:
        """log ∫ h(Q)·Q^(d/2−1) dQ."""
        raise NotImplementedError

    def fisher(self) -> Tensor:
        """J = Var[Q·u(Q)] / (2d)."""
        raise NotImplementedError

    def moment(self, order: float) -> Tensor:
        """E[Q^order], infinite where it does not exist."""
        raise NotImplementedError

    def mean_log(self) -> Tensor:
        raise NotImplementedError

    def mean_log_h(self) -> Tensor:
        raise NotImplementedError

    def entropy_of_log(self) -> Tensor:
        """The entropy of log Q."""
        return self.log_normalizer() - self.mean_log_h() - self.d / 2 * self.mean_log()

    def peak(self, k: Tensor) -> Tensor:
        """The q that maximizes h(q)·q^(k/2)."""
        raise NotImplementedError

    def rsample(self, shape: torch.Size) -> Tensor:
        """Differentiable draws. ``shape`` ends with a shape to which the parameters broadcast."""
        raise NotImplementedError

    def survival(self, q: Tensor) -> Tensor:
        """P(Q > q)."""
        raise NotImplementedError


def log_gamma_ratio(a: Tensor, b: Tensor) -> Tensor:
    """log Γ(a+b) − log Γ(a) − b·log a, by Stirling's series where the terms would cancel."""
    series = (a + b - 0.5) * (b / a).log1p() - b
    series = series - b / (12 * a * (a + b)) + (a**-3 - (a + b) ** -3) / 360
    return torch.where(a > 200, series, (a + b).lgamma() - a.lgamma() - b * a.log())


def log_gamma_entropy(a: Tensor) -> Tensor:
    """The entropy of log Gamma(a), by Stirling's series where its terms would cancel."""
    series = ((2 * math.pi / a).log() + 1) / 2 + 1 / (6 * a) - 1 / (90 * a**3)
    return torch.where(a > 200, series, a.lgamma() - a * a.digamma() + a)


def standard_normal(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """``torch.randn``, whose double precision is not vectorized on the CPU, as the quantile is."""
    if not like.is_cpu or like.dtype.to_real() != torch.float64:
        return torch.randn(shape, dtype=like.dtype, device=like.device)
    pair = (2,) if like.is_complex() else ()
    uniform = torch.rand((*shape, *pair), dtype=torch.float64, device=like.device)
    # The offset centres the grid of uniforms, so that it never reaches −1.
    noise = uniform.mul_(2).add_(2.0**-53 - 1).erfinv_()
    return torch.view_as_complex(noise) if pair else noise.mul_(2**0.5)


def standard_gamma(concentration: Tensor, shape: torch.Size) -> Tensor:
    return gamma_law(concentration.expand(shape)).rsample()


def gamma_law(concentration: Tensor, rate: float = 1.0) -> torch.distributions.Gamma:
    rates = concentration.new_full((), rate)
    return torch.distributions.Gamma(concentration, rates, validate_args=False)
