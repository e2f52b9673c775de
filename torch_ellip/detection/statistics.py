"""The detectors' statistics, and their laws under a sample covariance of Gaussian vectors."""

import enum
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


class Detector(enum.Enum):
    ANMF, AMF, RX = range(3)

    @property
    def has_scale(self) -> bool:
        return self is not Detector.ANMF

    def statistic(self, cells: Tensor, steering: Tensor) -> Tensor:
        """Of whitened cells and steering vectors."""
        if self is Detector.RX:
            return squared_norm(cells)
        overlap = torch.einsum("...i,...i->...", steering.conj(), cells)
        matched = real_product(overlap, overlap) / squared_norm(steering)
        if self is Detector.AMF:
            return matched
        power = squared_norm(cells)
        return (matched / power.masked_fill(power == 0, 1)).clamp_max(1)

    def odds(self, statistic: Tensor) -> Tensor:
        """The statistic on the scale (0, ∞)."""
        return statistic if self.has_scale else statistic / (1 - statistic)

    def survival(self, odds: np.ndarray, law: Sample) -> np.ndarray:
        if self is Detector.RX:
            return law.ratio_survival(odds / law.inflation, law.p)
        if self is Detector.AMF:
            return law.matched_survival(np.outer(odds / law.inflation, law.loss_factors()))
        return law.matched_survival(np.outer(odds, 1 - law.loss_factors()))
