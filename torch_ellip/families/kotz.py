"""The Kotz family and its special cases."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ..kernels import formulas
from .base import Coordinate, DensityGenerator, Parameter, above
from .law import RadialLaw, log_gamma_entropy, log_gamma_ratio, standard_gamma

_LOG_B = Coordinate(-0.5, math.log(0.02), math.log(50))
# log((d/2 + a − 1) / (d/2)), so that the start is a = 1.
_LOG_A = Coordinate(0.0, -16.0, 10.0)


class Gaussian(DensityGenerator):
    """h(q) = exp(−q/2): the normal and Wishart laws. Every weight is 1.

    Example:
        >>> X = torch.randn(100, 3)
        >>> torch.allclose(te.fit_elliptical(X).scatter, X.T.cov(correction=0), atol=1e-5)
        True
    """

    closed_form = True

    def log_h(self, q: Tensor, d: Tensor) -> Tensor:
        return q / -2

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        return torch.ones_like(q)

    @property
    def weighs_alike(self) -> bool:
        return type(self) is Gaussian

    def _formula(self, d: Any) -> formulas.Formula:
        return formulas.Formula(formulas.GAUSSIAN)

    def typical(self, d: Tensor) -> Tensor:
        return d

    def law(self, d: Tensor) -> RadialLaw:
        one = d.new_ones(())
        return _KotzLaw(one, one, d.new_full((), -math.log(2)), d)


class Kotz(DensityGenerator):
    """h(q) = q^(a−1)·exp(−r·q^b), for a > 1 − d/2 and b, r > 0.

    None estimates ``a`` or ``b``; an estimate of b stays within [0.02, 50]. No data can tell ``r``
    from the scale of Σ, so None chooses the r at which log Q peaks at log d, as a Gaussian's does.

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> te.fit_elliptical(X, te.Kotz(1, 0.5, 0.5)).scatter.shape
        torch.Size([4, 4])
    """

    closed_form = True
    parameter_names: tuple[str, ...] = ("a", "b", "r")
    positive_names = ("b", "r")

    def __init__(
        self, a: Parameter | None = None, b: Parameter | None = None, r: Parameter | None = None
    ) -> None:
        self.a = above(a, -math.inf, "a", "real")
        self.b = above(b, 0, "b", "positive")
        self.r = above(r, 0, "r", "positive")

    def _a(self) -> Any:
        return self.a

    def log_h(self, q: Tensor, d: Tensor) -> Tensor:
        log_q = q.clamp_min(torch.finfo(q.dtype).tiny).log()
        # r and q^b can overflow apart.
        return (self._a() - 1) * log_q - (self.b * log_q + self._log_r()).exp()

    def _log_r(self) -> Any:
        return self.r.log() if isinstance(self.r, Tensor) else math.log(self.r)

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        return formulas.kotz(q, d, self._a(), self.b, self._log_r())

    def _formula(self, d: Any) -> formulas.Formula | None:
        if self.unknowns():
            return None
        return formulas.Formula(formulas.KOTZ, (self._a(), self.b, self._log_r()))

    def for_field(self, c: int, d: Parameter) -> Self:
        above(self.b, 0, "b", "positive")
        above(self.r, 0, "r", "positive")
        above(self._a(), 1 - d / 2, "a", "greater than 1 − d/2, where d = c·n·p")
        return self

    def law(self, d: Tensor) -> RadialLaw:
        family = self.in_double(d.device)
        return _KotzLaw(family._a() + torch.zeros_like(d), family.b, family.r.log(), d)

    def magnitude(self, d: Tensor) -> Tensor:
        return d + (d / 2 + self._a() - 1) * (1 + 1 / self.b)

    def coordinates(self) -> list[Coordinate]:
        return [{"a": _LOG_A, "b": _LOG_B}[name] for name in self.unknowns() if name != "r"]

    def at_coordinates(self, values: list[Tensor], d: Tensor) -> Self:
        remaining = iter(values)
        family = self
        if "a" in self.unknowns():
            family = family.replace(a=1 + d / 2 * next(remaining).expm1())
        if self.b is None:
            family = family.replace(b=next(remaining).exp())
        if self.r is None:
            family = family.replace(r=(d / 2 + family._a() - 1) / family.b * d**-family.b)
        return family


class _TwoParameterKotz(Kotz):
    parameter_names = ("b", "r")

    def __init__(self, b: Parameter | None = None, r: Parameter | None = None) -> None:
        self.b = above(b, 0, "b", "positive")
        self.r = above(r, 0, "r", "positive")

    @property
    def a(self) -> Any:
        return self._a()


class Weibull(_TwoParameterKotz):
    """Kotz with a = b.

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> te.fit_elliptical(X, te.Weibull(1)).scatter.shape
        torch.Size([4, 4])
    """

    _formula = Kotz._formula

    def _a(self) -> Any:
        return self.b


class GeneralizedGaussian(_TwoParameterKotz):
    """Kotz with a = 1: h(q) = exp(−r·q^b).

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> te.fit_elliptical(X, te.GeneralizedGaussian(0.5)).scatter.shape
        torch.Size([4, 4])
    """

    _formula = Kotz._formula

    def _a(self) -> Any:
        return 1.0


class _KotzLaw(RadialLaw):
    """r·Q^b ~ Gamma(shape)."""

    def __init__(self, a: Tensor, b: Tensor, log_r: Tensor, d: Tensor) -> None:
        self.a, self.b, self.log_r, self.d = a, b, log_r, d
        self.shape = (d / 2 + a - 1) / b

    def _from_gamma(self, log_gamma: Tensor) -> Tensor:
        return ((log_gamma - self.log_r) / self.b).exp()

    def log_normalizer(self) -> Tensor:
        return self.shape.lgamma() - self.b.log() - self.shape * self.log_r

    def fisher(self) -> Tensor:
        return 2 * self.b.square() * self.shape / self.d

    def moment(self, order: float) -> Tensor:
        power = order / self.b
        return (log_gamma_ratio(self.shape, power) + power * (self.shape.log() - self.log_r)).exp()

    def mean_log(self) -> Tensor:
        return (self.shape.digamma() - self.log_r) / self.b

    def mean_log_h(self) -> Tensor:
        return (self.a - 1) * self.mean_log() - self.shape

    def entropy_of_log(self) -> Tensor:
        return log_gamma_entropy(self.shape) - self.b.log()

    def peak(self, k: Tensor) -> Tensor:
        return self._from_gamma(((k / 2 + self.a - 1) / self.b).log())

    def rsample(self, shape: torch.Size) -> Tensor:
        # Gamma(s) = Gamma(s+1)·U^(1/s), whose logarithm does not underflow for a small s.
        uniform = 1 - torch.rand(shape, dtype=torch.float64, device=self.d.device)
        boosted = standard_gamma(self.shape + 1, shape)
        return self._from_gamma(boosted.log() + uniform.log() / self.shape)

    def survival(self, q: Tensor) -> Tensor:
        return torch.special.gammaincc(self.shape, (self.log_r + self.b * q.log()).exp())
