"""Covariances of trials as they are recorded: of any length and rank, and with dropouts."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributions.constraints import require_finite_vectors
from ..errors import EllipError, InputError, subscript
from ..estimators.signals import signal_covariance
from ..families import Family, Gaussian
from ..linalg.basics import all_finite, congruence, hermitian, trace
from ..linalg.defects import channel_mixing, independent_channels

# Where no channel changes for this many times, the signal has dropped out or is padding.
_DROPOUT = 8


class TrialModel(NamedTuple):
    """No family stands for the compound Gaussian."""

    family: Family | None
    location: Any
    shrinkage: Any
    structure: Any = None

    def _whole(self, signals: Tensor, name: str) -> Tensor:
        """The fit is on the independent channels, so an average reference changes only the rank."""
        mixing, (p, times) = None, signals.shape[-2:]
        robust = type(self.family) is not Gaussian and self.structure is None
        if (
            robust
            and signals.numel()
            and not isinstance(self.shrinkage, str)
            and not self.shrinkage
        ):
            wide = signals.to(torch.promote_types(signals.dtype, torch.float64))
            plain = signal_covariance(wide, Gaussian(), self.location, 0.0).reshape(-1, p, p)
            pooled = (plain / trace(plain).clamp_min(1e-300)[:, None, None]).sum(0)
            channels = independent_channels(pooled, signals.dtype)
            if 0 < len(channels) < p < times:
                mixing, signals = channel_mixing(pooled, channels), signals[..., channels, :]
        result = signal_covariance(signals, *self, name)
        return result if mixing is None else hermitian(congruence(mixing.to(result.dtype), result))

    def _live_part(self, trial: Tensor, live: Tensor, name: str) -> Tensor:
        if not live.any():
            return trial.new_zeros(len(trial), len(trial))
        too_few = int(live.sum()) <= 2 * len(trial)
        return (self._replace(family=Gaussian()) if too_few else self)._whole(trial[:, live], name)

    def covariances(self, signals: Tensor, name: str = "X") -> Tensor:
        """``(..., channels, times)`` to ``(..., channels, channels)``."""
        if not all_finite(signals):
            signals = signals.masked_fill(signals.isnan().all((-2, -1), keepdim=True), 0)
            require_finite_vectors(signals, name)
        if type(self.family) is Gaussian or not (parts := _live_times(signals)):
            return self._whole(signals, name)
        intact = signals.clone()
        for index in parts:
            intact[index] = 0
        found = self._whole(intact, name)
        for index, live in parts.items():
            found[index] = self._live_part(signals[index], live, subscript(name, index))
        return found

    def ragged_covariances(self, trials: Sequence[Tensor]) -> Tensor:
        """Of trials that differ only in their last size. Those of one length are fitted at once."""
        groups = defaultdict(list)
        for index, trial in enumerate(trials):
            if trial.ndim < 2 or trial.shape[:-1] != trials[0].shape[:-1] or not trial.numel():
                raise InputError(
                    f"X[{index}] has shape {tuple(trial.shape)}, and X[0] "
                    f"{tuple(trials[0].shape)}. Each trial must be (..., channels, times), and "
                    "only the times may differ."
                )
            groups[trial.shape[-1]].append(index)
        found = torch.cat([_together(self.covariances, trials, own) for own in groups.values()])
        places = torch.tensor([index for own in groups.values() for index in own])
        return found[places.argsort()]


def _together(
    estimate: Callable[[Tensor, str], Tensor], trials: Sequence[Tensor], indices: list[int]
) -> Tensor:
    with contextlib.suppress(EllipError):
        return estimate(torch.stack([trials[i] for i in indices]), "X")
    # The message must give the trial's place in the whole list.
    return torch.stack([estimate(trials[i], f"X[{i}]") for i in indices])


def _live_times(signals: Tensor) -> dict[tuple[int, ...], Tensor]:
    """The times to keep, in each trial that has a dropout."""
    marks = signals[..., :: _DROPOUT // 2]
    first = marks[..., 0, :]
    if signals.shape[-1] < _DROPOUT or not (first[..., 1:] == first[..., :-1]).any():
        return {}
    held = (signals[..., 1:] == signals[..., :-1]).all(-2)
    starts = held.unfold(-1, _DROPOUT - 1, 1).all(-1)
    dead = torch.nn.functional.pad(starts, (_DROPOUT - 1,) * 2).unfold(-1, _DROPOUT, 1).any(-1)
    partly = dead.any(-1) & ~held.all(-1)
    return {index: ~dead[index] for index in map(tuple, partly.nonzero().tolist())}
