"""Layers with no parameters."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..linalg.basics import vectorize
from ..linalg.functions import floor_eigenvalues, matrix_function
from ..linalg.spectra import Exp, Floor, FlooredLog
from .base import Layer, as_matrices


def _checked_threshold(threshold: float) -> float:
    if not 0 < threshold <= 1:
        raise InputError(
            f"threshold is relative to the mean eigenvalue, so must lie in (0, 1]; got {threshold}."
        )
    return float(threshold)


class ReEig(Layer):
    """Raise each eigenvalue to at least ``threshold`` times its matrix's mean eigenvalue."""

    def __init__(self, threshold: float = 1e-4, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.threshold = _checked_threshold(threshold)

    def forward(self, x: Tensor) -> Tensor:
        return floor_eigenvalues(as_matrices(x), self.threshold)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"


class LogEig(Layer):
    """The matrix logarithm.

    ``LogEig(threshold)`` is ``ReEig(threshold)`` and the logarithm in one decomposition. The
    default threshold is the dtype's rounding, so that a singular matrix gives a finite result.
    """

    def __init__(
        self, threshold: float | None = None, *, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.threshold = None if threshold is None else _checked_threshold(threshold)

    def forward(self, x: Tensor) -> Tensor:
        x = as_matrices(x)
        return matrix_function(x, FlooredLog(Floor(self.threshold or torch.finfo(x.dtype).eps)))

    def extra_repr(self) -> str:
        return "" if self.threshold is None else f"threshold={self.threshold}"


class ExpEig(Layer):
    """The matrix exponential."""

    def forward(self, x: Tensor) -> Tensor:
        return matrix_function(as_matrices(x), Exp())


class Vectorize(Layer):
    """A real vector with the matrix's Frobenius norm: p(p+1)/2 entries, or p² if complex.

    The diagonal comes first, then √2 times the upper triangle by rows, each real part followed by
    its imaginary part.
    """

    def forward(self, x: Tensor) -> Tensor:
        return vectorize(as_matrices(x))
