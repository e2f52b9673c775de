"""Weight functions with no density, for vectors."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ..errors import InputError
from ..kernels import formulas
from .base import Family, Parameter


class Tyler(Family):
    """Tyler's weights u₂ = p/t and u₁ = √(p/t). They fix no scale, so det Σ = 1.

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> scatter = te.fit_elliptical(X, te.Tyler()).scatter
        >>> round(float(torch.linalg.eigvalsh(scatter).prod()), 3)
        1.0

    Reference:
        D. E. Tyler, "A distribution-free M-estimator of multivariate scatter", Annals of
        Statistics, 1987.
    """

    closed_form = True
    fixes_scale = False
    directional = True

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        return formulas.tyler(q, d)

    def location_weight(self, q: Tensor, d: Tensor) -> Tensor:
        return formulas.tyler_location(q, d)

    def _formula(self, d: Any) -> formulas.Formula:
        return formulas.Formula(formulas.TYLER)


class Huber(Family):
    """Huber's weights u₂ = min(1, k/t)/b and u₁ = min(1, √(k/t)).

    A share ``quantile`` of Gaussian samples has t < k, and b makes the scatter their covariance.

    Example:
        >>> X = torch.randn(500, 3)
        >>> X[:10] *= 1000
        >>> bool(te.fit_elliptical(X, te.Huber()).scatter.max() < 1.5)
        True

    Reference:
        R. A. Maronna, "Robust M-estimators of multivariate location and scatter", Annals of
        Statistics, 1976.
    """

    closed_form = True
    _known: tuple[float, float] | None = None

    def __init__(self, quantile: float = 0.9) -> None:
        if np.ndim(quantile) or not 0 < quantile < 1:
            raise InputError(
                f"quantile must be one number strictly between 0 and 1; got {quantile}."
            )
        self.quantile = float(quantile)

    def _constants(self, dimension: Parameter) -> tuple[float, float]:
        if self._known is not None:
            return self._known
        d = float(dimension)
        corner = float(scipy.special.chdtri(d, 1 - self.quantile))
        return corner, float(scipy.special.chdtr(d + 2, corner)) + corner * (1 - self.quantile) / d

    def for_field(self, c: int, d: Parameter) -> Self:
        # Reading d waits for the device, so a fit does it once.
        return self.replace(_known=self._constants(d))

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        return formulas.huber(q, d, *self._constants(d))

    def location_weight(self, q: Tensor, d: Tensor) -> Tensor:
        return formulas.huber_location(q, d, self._constants(d)[0])

    def _formula(self, d: Any) -> formulas.Formula:
        return formulas.Formula(formulas.HUBER, self._constants(d))

    def __repr__(self) -> str:
        return f"Huber(quantile={self.quantile:g})"


class Maronna(Family):
    """Any location weight ``u1`` and scatter weight ``u2``.

    Each maps a tensor of t = (x−μ)ᴴΣ⁻¹(x−μ) to weights, elementwise. A solution needs t·u2(t) to
    increase past p.

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> family = te.Maronna(lambda t: 1 / (3 + t), lambda t: 7 / (3 + t))  # Student's
        >>> bool(te.fit_elliptical(X, family).converged)
        True

    Reference:
        R. A. Maronna, "Robust M-estimators of multivariate location and scatter", Annals of
        Statistics, 1976.
    """

    _c = 1

    def __init__(self, u1: Callable[[Tensor], Tensor], u2: Callable[[Tensor], Tensor]) -> None:
        if not (callable(u1) and callable(u2)):
            raise InputError("u1 and u2 must be functions from a tensor of t to its weights.")
        self.u1, self.u2 = u1, u2

    def for_field(self, c: int, d: Parameter) -> Self:
        return self.replace(_c=c)

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        return self.u2(q / self._c) * torch.ones_like(q)

    def location_weight(self, q: Tensor, d: Tensor) -> Tensor:
        return self.u1(q / self._c) * torch.ones_like(q)


class Textured(Family):
    """The weights 1/τ = p/(t + ε) of the compound Gaussian, at a scatter of determinant 1."""

    closed_form = True
    parameter_names = ("floor",)
    fixes_scale = False
    has_loss = True

    def __init__(self, floor: Parameter | None) -> None:
        self.floor = floor  # c·ε, in the units of q

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        return formulas.textured(q, d, self.floor)

    def _formula(self, d: Any) -> formulas.Formula:
        return formulas.Formula(formulas.TEXTURED, (self.floor,))
