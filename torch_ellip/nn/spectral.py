"""Layers with no parameters."""

import torch
from torch import Tensor

from .._typing import Device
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
    """Raise each eigenvalue of ``(..., p, p)`` to at least ``threshold`` times their mean.

    Example:
        >>> x = torch.diag(torch.tensor([1.0, 4.0]))
        >>> te.nn.ReEig(0.8)(x).diagonal()
        tensor([2., 4.])

    Reference:
        Z. Huang and L. Van Gool, "A Riemannian network for SPD matrix learning", AAAI 2017.
    """

    def __init__(
        self, threshold: float = 1e-4, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.threshold = _checked_threshold(threshold)

    def forward(self, x: Tensor) -> Tensor:
        return floor_eigenvalues(as_matrices(x), self.threshold)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"


class LogEig(Layer):
    """The matrix logarithm of ``(..., p, p)``: U·log(Λ)·Uᴴ, for x = U·Λ·Uᴴ.

    ``LogEig(threshold)`` is ``ReEig(threshold)`` and the logarithm in one decomposition. The
    default threshold is the dtype's rounding, so that a singular matrix gives a finite result.

    Example:
        >>> x = torch.diag(torch.tensor([1.0, 4.0]))
        >>> te.nn.LogEig()(x).diagonal()
        tensor([0.0000, 1.3863])

    Reference:
        Z. Huang and L. Van Gool, "A Riemannian network for SPD matrix learning", AAAI 2017.
    """

    def __init__(
        self,
        threshold: float | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.threshold = None if threshold is None else _checked_threshold(threshold)

    def forward(self, x: Tensor) -> Tensor:
        x = as_matrices(x)
        return matrix_function(x, FlooredLog(Floor(self.threshold or torch.finfo(x.dtype).eps)))

    def extra_repr(self) -> str:
        return "" if self.threshold is None else f"threshold={self.threshold}"


class ExpEig(Layer):
    """The matrix exponential of ``(..., p, p)``: U·exp(Λ)·Uᴴ, for x = U·Λ·Uᴴ.

    Example:
        >>> te.nn.ExpEig()(torch.zeros(2, 2)).diagonal()
        tensor([1., 1.])
    """

    def forward(self, x: Tensor) -> Tensor:
        return matrix_function(as_matrices(x), Exp())


class Vectorize(Layer):
    """A real vector with the matrix's Frobenius norm: p(p+1)/2 entries, or p² if complex.

    The diagonal comes first, then √2 times the upper triangle by rows, each real part followed by
    its imaginary part.

    Example:
        >>> te.nn.Vectorize()(torch.tensor([[2.0, 1], [1, 3]]))
        tensor([2.0000, 3.0000, 1.4142])
    """

    def forward(self, x: Tensor) -> Tensor:
        return vectorize(as_matrices(x))
