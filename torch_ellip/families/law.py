"""The law of the quadratic form Q, and the standard draws from which laws are sampled."""

import torch
from torch import Tensor


class RadialLaw:
    """The law with density proportional to h(Q)·Q^(d/2−1). Every result is float64."""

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

    def peak(self, k: Tensor) -> Tensor:
        """The q that maximizes h(q)·q^(k/2)."""
        raise NotImplementedError

    def rsample(self, shape: torch.Size) -> Tensor:
        """Differentiable draws. ``shape`` ends with a shape to which the parameters broadcast."""
        raise NotImplementedError

    def survival(self, q: Tensor) -> Tensor:
        """P(Q > q)."""
        raise NotImplementedError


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
