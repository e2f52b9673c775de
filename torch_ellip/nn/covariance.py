"""From signals to covariance matrices."""

import torch
from torch import Tensor

from .._arrays import as_tensor
from .._precision import full_precision
from .._typing import Device
from ..errors import InputError, require_choice
from ..estimators.signals import signal_covariance
from ..families import Family, Gaussian
from ..fitting.arguments import as_bounded, is_chosen
from .base import FamilyLayer


class Covariance(FamilyLayer):
    """``(..., channels, times)`` to ``(..., channels, channels)``, in the data's units.

    Args:
        family: ``Gaussian()`` gives the sample covariance, divided by the number of times. Any
            other gives the ``scaled_scatter`` of ``fit_elliptical``. Parameters of the family that
            are ``torch.nn.Parameter``s train with the layer.
        shrinkage: a number in [0, 1], a ``torch.nn.Parameter``, "auto" or "nonlinear".
        location: "joint", "mean", or 0 for signals known to be centred.

    Example:
        >>> te.nn.Covariance(te.StudentT(5))(torch.randn(16, 8, 100)).shape
        torch.Size([16, 8, 8])
    """

    def __init__(
        self,
        family: Family = Gaussian(),
        shrinkage: float | Tensor | str = 0.0,
        location: str | int = "joint",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._set_family(family)
        if location != 0:
            require_choice("location, if not 0,", location, ("joint", "mean"))
        if not is_chosen(shrinkage):
            as_bounded(shrinkage, "shrinkage", 1, getattr(shrinkage, "device", torch.device("cpu")))
        self.location = location
        self.shrinkage: float | Tensor | str
        if isinstance(shrinkage, Tensor) and not isinstance(shrinkage, torch.nn.Parameter):
            self.register_buffer("shrinkage", shrinkage, persistent=False)
        else:
            self.shrinkage = shrinkage

    def forward(self, x: Tensor) -> Tensor:
        x = as_tensor(x, "input")
        if x.ndim < 2 or not x.shape[-1]:
            raise InputError(f"input must be (..., channels, times); got {tuple(x.shape)}.")
        amount = self.shrinkage
        if isinstance(amount, Tensor):
            # A learned amount is reflected at 0 and 1: beyond a clamp it would have no gradient.
            amount = torch.where(amount % 2 > 1, 2 - amount % 2, amount % 2)
        with full_precision(x.device):
            return signal_covariance(x, self.family, self.location, amount)

    def extra_repr(self) -> str:
        return repr(self.family)
