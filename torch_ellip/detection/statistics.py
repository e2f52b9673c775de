"""The detectors' statistics, and their laws under a sample covariance of Gaussian vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ..linalg.basics import real_product, squared_norm

# Tanh-sinh nodes, which crowd toward the small loss factors that make the far tail.
_STEPS = np.linspace(-3.1, 3.1, 125)
_LEVELS = scipy.special.expit(np.pi * np.sinh(_STEPS))
_WIDTHS = _LEVELS * (1 - _LEVELS) * np.cosh(_STEPS)


class Sample(NamedTuple):
    """A sample covariance of ``freedom`` degrees, which ``inflation`` divides in a cell's frame."""

    freedom: float
    inflation: float
    p: int
    c: int

    def loss_factors(self) -> np.ndarray:
        """Quantiles of the share of the signal-to-clutter ratio that estimation leaves."""
        if self.p == 1:
            return np.ones_like(_LEVELS)
        shapes = self.c * (self.freedom - self.p + 2) / 2, self.c * (self.p - 1) / 2
        return scipy.special.betaincinv(*shapes, _LEVELS)

    def ratio_survival(self, ratio: np.ndarray, dimensions: int) -> np.ndarray:
        """Of a power in these dimensions, over that which the estimate leaves free."""
        shapes = self.c * (self.freedom - self.p + 1) / 2, self.c * dimensions / 2
        return scipy.special.betainc(*shapes, 1 / (1 + ratio))

    def matched_survival(self, ratios: np.ndarray) -> np.ndarray:
        return self.ratio_survival(ratios, 1) @ _WIDTHS / _WIDTHS.sum()


def _matched(cells: Tensor, steering: Tensor) -> Tensor:
    overlap = torch.einsum("...i,...i->...", steering.conj(), cells)
    return real_product(overlap, overlap) / squared_norm(steering)


def _normalized(cells: Tensor, steering: Tensor) -> Tensor:
    power = squared_norm(cells)
    return (_matched(cells, steering) / power.masked_fill(power == 0, 1)).clamp_max(1)


class Detector(NamedTuple):
    # Of whitened cells and steering vectors.
    statistic: Callable[[Tensor, Tensor], Tensor]
    # The statistic on the scale (0, ∞), and its survival function there.
    odds: Callable[[Tensor], Tensor]
    survival: Callable[[np.ndarray, Sample], np.ndarray]
    has_scale: bool


ANMF = Detector(
    _normalized,
    lambda x: x / (1 - x),
    lambda x, law: law.matched_survival(np.outer(x, 1 - law.loss_factors())),
    False,
)
AMF = Detector(
    _matched,
    lambda x: x,
    lambda x, law: law.matched_survival(np.outer(x / law.inflation, law.loss_factors())),
    True,
)
RX = Detector(
    lambda cells, steering: squared_norm(cells),
    lambda x: x,
    lambda x, law: law.ratio_survival(x / law.inflation, law.p),
    True,
)
