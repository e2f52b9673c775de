"""A ready network."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from .batch_norm import WishartBatchNorm
from .bimap import BiMap
from .channel_scale import ChannelScale
from .spectral import LogEig, ReEig, Vectorize


class _RealLinear(torch.nn.Linear):
    """Stays real when the network around it is cast to a complex dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_real(tensor: Tensor) -> Tensor:
            return new.real.clone() if (new := fn(tensor)).is_complex() else new

        return super()._apply(keep_real, recurse)


class SPDNet(torch.nn.Module):
    """Covariances ``(..., sizes[0], sizes[0])``, in any units, to logits ``(..., n_classes)``.

    The first training batch sets each channel's unit. Each further size adds a ``BiMap``, a
    ``WishartBatchNorm`` and a ``ReEig``. A ``LogEig``, which absorbs the last ``ReEig``, and a
    linear layer end it.

    Args:
        sizes: the matrix sizes, which may not increase.
        n_classes: the number of logits.
        threshold: that of each ``ReEig``.
        process_group: synchronize batch statistics over this group.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        n_classes: int,
        threshold: float = 1e-4,
        process_group: Any = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if not len(sizes):
            raise InputError("sizes must hold at least the input's size, such as [22, 16].")
        place = {"device": device, "dtype": dtype or torch.get_default_dtype()}
        layers: list[torch.nn.Module] = [ChannelScale(sizes[0], process_group, **place)]
        for p_in, p_out in pairwise(sizes):
            if len(layers) > 1:
                layers.append(WishartBatchNorm(p_in, process_group=process_group, **place))
                layers.append(ReEig(threshold))
            layers.append(BiMap(p_in, p_out, **place))
        p = sizes[-1]
        layers.append(WishartBatchNorm(p, process_group=process_group, **place))
        self.features = torch.nn.Sequential(*layers, LogEig(threshold), Vectorize())
        count = p * p if place["dtype"].is_complex else p * (p + 1) // 2
        self.classifier = _RealLinear(
            count, n_classes, device=device, dtype=place["dtype"].to_real()
        )

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        if features.shape[-1] != self.classifier.in_features:
            raise InputError("A real network cannot be made complex. Build it with that dtype.")
        return self.classifier(features.to(self.classifier.weight.dtype))
