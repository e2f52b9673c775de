"""Sums over the sets into which a layer's samples fall."""

from typing import NamedTuple

import torch
from torch import Tensor

_LEVEL_STEPS = 3


class Groups(NamedTuple):
    """Each set is a row of the samples' axis, or else the samples that share one of ``codes``."""

    codes: Tensor | None = None
    sets: int = 1

    def total(self, values: Tensor, event_dims: int = 0) -> Tensor:
        """Over each set's samples."""
        if self.codes is None:
            return values.sum(-1 - event_dims)
        sums = values.new_zeros((self.sets, *values.shape[1:]))
        return sums.index_add(0, self.codes, values)

    def each(self, values: Tensor, event_dims: int = 0) -> Tensor:
        """Each set's value, for each of its samples."""
        if self.codes is None:
            return values.unsqueeze(-1 - event_dims)
        return values.index_select(0, self.codes)

    def rows(self, share: Tensor) -> Tensor:
        """``(sets, samples)``, with 0 for the samples of other sets."""
        if self.codes is None:
            return share
        return share * (self.codes == torch.arange(self.sets, device=share.device)[:, None])

    def level(self, logs: Tensor, alive: Tensor) -> Tensor:
        """A robust, smooth mean of those ``alive``. NaN for none."""
        weights = alive.to(logs.dtype)
        for _ in range(_LEVEL_STEPS):
            total, mass = self.total(torch.stack([weights * logs, weights], -1), 1).unbind(-1)
            level = total / mass.masked_fill(mass == 0, 1)
            weights = alive / (1 + (logs - self.each(level)).square())
        return level.masked_fill(mass == 0, torch.nan)
