"""Bring channels to one scale before a layer mixes them."""

from typing import Any

import torch
from torch import Tensor

from ..linalg.basics import diagonal
from ..solver.collective import Ranks
from .base import Layer, as_matrices, promoted


class ChannelScale(Layer):
    """Divide each channel by its typical size in the first training batch in which it is alive.

    Without it, rounding loses the small channels when EEG and MEG are mixed.
    """

    scales: Tensor

    def __init__(
        self, p: int, process_group: Any = None, *, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.process_group = process_group
        self.register_buffer("scales", torch.zeros(p, device=device, dtype=dtype).real.clone())

    def reset_parameters(self) -> None:
        self.scales.zero_()

    @torch.no_grad()
    def _learn(self, x: Tensor) -> None:
        logs = diagonal(x).reshape(-1, x.shape[-1]).log()
        sums = torch.stack([logs.nan_to_num(0, 0, 0).sum(0), logs.isfinite().sum(0)])
        total, count = Ranks(self.process_group).sum(sums)
        typical = (total / (2 * count)).exp().nan_to_num(0)
        self.scales.copy_(torch.where(self.scales == 0, typical, self.scales))

    def units(self) -> Tensor:
        """The unit of each entry. A channel that has never been alive takes the largest scale."""
        scales = self.scales.real
        scales = torch.where(scales == 0, scales.max(), scales)
        scales = scales.masked_fill(scales == 0, 1)
        return scales.unsqueeze(-1) * scales

    def forward(self, x: Tensor) -> Tensor:
        x, _ = promoted(as_matrices(x, len(self.scales)), self.scales)
        if self.training:
            self._learn(x)
        return x / self.units().to(x.dtype.to_real())
