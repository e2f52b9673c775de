"""Bring channels to one scale before a layer mixes them."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..linalg.basics import diagonal
from ..solver.collective import Ranks
from .base import Layer, as_matrices, promoted

_LARGEST_DRIFT = 100.0
# How many far batches it takes to replace a size: when it is new, and at most.
_FIRST_SUPPORT, _MOST_SUPPORT = 2, 4


class ChannelScale(Layer):
    """Divide each channel by its typical size in the first training batch.

    Without it, rounding loses the small channels when EEG and MEG are mixed. A size is taken again
    only if batches far from it outnumber the last few that agreed, as when an electrode was flat
    at first.
    """

    scales: Tensor
    support: Tensor

    def __init__(
        self, p: int, process_group: Any = None, *, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.process_group = process_group
        real = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32).to_real()
        self.register_buffer("scales", torch.zeros(p, device=device, dtype=real))
        self.register_buffer("support", torch.zeros(p, dtype=torch.long, device=device))

    def reset_parameters(self) -> None:
        self.scales.zero_()
        self.support.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        scales = self.scales.real
        super()._apply(fn, recurse)
        # Half precision cannot hold the data's units.
        if self.scales.dtype.itemsize < 4:
            self.scales = scales.to(self.scales.device, torch.float32)
        return self

    def _added_buffers(self, stored: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
        scales = stored("scales")
        return {} if scales is None else {"support": (scales != 0) * _MOST_SUPPORT}

    @torch.no_grad()
    def _learn(self, x: Tensor) -> None:
        (variances,), _ = Ranks(self.process_group).joined(diagonal(x).reshape(-1, x.shape[-1]))
        if not len(variances):
            return
        alive = (variances > 0) & (variances < torch.inf)
        typical = variances.where(alive, torch.nan).nanmedian(0).values.sqrt()
        # A channel that is dead in this batch has a NaN here, and casts no vote.
        drift, limit = (typical / self.scales.real).log().abs(), math.log(_LARGEST_DRIFT)
        support = self.support + (drift <= limit).long() - (drift > limit).long()
        stale = (drift > limit) & (support <= 0)
        self.scales.copy_(torch.where(stale, typical, self.scales))
        self.support.copy_(support.masked_fill(stale, _FIRST_SUPPORT).clamp_max(_MOST_SUPPORT))

    def units(self) -> Tensor:
        """The unit of each entry. A channel that has never been alive takes the largest scale."""
        scales = self.scales.real
        scales = torch.where(scales == 0, scales.max(), scales)
        scales = scales.masked_fill(scales == 0, 1)
        return scales.unsqueeze(-1) * scales

    def forward(self, x: Tensor) -> Tensor:
        x, _ = promoted(as_matrices(x, len(self.scales)), self.scales)
        if self._learns:
            self._learn(x)
        return x / self.units().to(x.dtype.to_real())
