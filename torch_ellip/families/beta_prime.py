"""The beta prime family, whose sizes have heavy tails on both sides."""

from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..kernels import formulas
from .base import Coordinate, DensityGenerator, Parameter, above
from .law import RadialLaw
from .student import LOG_TAILS, BetaPrimeLaw

# The bounds on log(d/2a), which is 0 for Student's law.
_LOG_SMALL_TAILS = Coordinate(1.0, 0.0, 20.0)


class BetaPrime(DensityGenerator):
    """h(q) = q^(a − d/2)·(1 + q/s)^(−(a+b)) with s = b·d/a, for 0 < a ≤ d/2 and b > 0.

    Q/s has the beta prime law (a, b): a smaller a allows more small samples, and a smaller b more
    large ones. q·u(q) stays within [d − 2a, d + 2b], so no size has unbounded influence. With
    a = d/2 this is ``StudentT(2 * b)``. None estimates a parameter.

    For a < d/2 the density is infinite at the location, so vectors need a known location or "mean".

    Example:
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> fit = te.fit_wishart(S, 10, te.BetaPrime())
        >>> bool(3 < 2 * fit.family.b < 8)  # 2b is Student's ν
        True
    """

    closed_form = True
    parameter_names = positive_names = ("a", "b")

    def __init__(self, a: Parameter | None = None, b: Parameter | None = None) -> None:
        self.a, self.b = above(a, 0, "a", "positive"), above(b, 0, "b", "positive")

    def log_h(self, q: Tensor, d: Tensor) -> Tensor:
        log_q = q.clamp_min(torch.finfo(q.dtype).tiny).log()
        return (self.a - d / 2) * log_q - (self.a + self.b) * (q * (self.a / self.b / d)).log1p()

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        return formulas.beta_prime(q, d, self.a, self.b)

    def _formula(self, d: Any) -> formulas.Formula | None:
        return None if self.unknowns() else formulas.Formula(formulas.BETA_PRIME, (self.a, self.b))

    def typical(self, d: Tensor) -> Tensor:
        return d

    def for_field(self, c: int, d: Parameter) -> Self:
        above(self.a, 0, "a", "positive")
        above(self.b, 0, "b", "positive")
        if self.a is not None and torch.as_tensor(self.a > d / 2 * (1 + 1e-6), device="cpu").any():
            raise InputError(
                f"a must be at most d/2, where d = c·n·p; got {self}. d/2 is Student's law."
            )
        return self

    def check_joint_location(self, d: float) -> None:
        if self.a is None or torch.as_tensor(self.a < d / 2, device="cpu").any():
            raise InputError(
                f"The density of {self} is infinite at the location, so an estimated one falls "
                "onto a sample. Centre the data and take the location as known, or use StudentT."
            )

    def law(self, d: Tensor) -> RadialLaw:
        family = self.in_double(d.device)
        return BetaPrimeLaw(family.a + torch.zeros_like(d), family.b, d)

    def coordinates(self) -> list[Coordinate]:
        return [{"a": _LOG_SMALL_TAILS, "b": LOG_TAILS}[name] for name in self.unknowns()]

    def at_coordinates(self, values: list[Tensor], d: Tensor) -> Self:
        own = dict(zip(self.unknowns(), values))
        family = self.replace(a=d / 2 * (-own["a"]).exp()) if "a" in own else self
        return family.replace(b=d / 2 / own["b"].expm1()) if "b" in own else family
