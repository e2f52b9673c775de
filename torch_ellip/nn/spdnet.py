"""A ready network."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from .._precision import full_precision
from .._typing import ArrayLike, Device, Group
from ..errors import InputError
from ..linalg.basics import trace
from .base import Layer, as_matrices
from .batch_norm import WishartBatchNorm
from .bimap import BiMap
from .channel_scale import ChannelScale
from .spectral import LogEig, ReEig, Vectorize

# Adam moves each weight at one rate, so a head with fewer features than this would learn slowly.
_ENOUGH_FEATURES = 128


class _RealLinear(torch.nn.Linear, Layer):
    """A linear layer with a fixed gain. It stays real when the network is cast to complex."""

    gain: Tensor

    def __init__(self, count: int, n_classes: int, device: Any, dtype: torch.dtype) -> None:
        super().__init__(count, n_classes, device=device, dtype=dtype)
        self.register_buffer("gain", self.weight.new_empty(()))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if "gain" in self._buffers:
            gain = max(1.0, math.sqrt(_ENOUGH_FEATURES / self.in_features))
            self.gain.fill_(gain)
            self.weight.mul_(0.1 / gain)
            self.bias.zero_()

    def _added_buffers(self, stored: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
        weight = stored("weight")
        return {} if weight is None else {"gain": weight.new_ones(())}

    def forward(self, input: Tensor) -> Tensor:
        with full_precision(input.device):
            return super().forward(input) * self.gain

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_real(tensor: Tensor) -> Tensor:
            return new.real.clone() if (new := fn(tensor)).is_complex() else new

        return super()._apply(keep_real, recurse)


class SPDNet(torch.nn.Module):
    """Covariances ``(..., sizes[0], sizes[0])``, in any units, to logits ``(..., n_classes)``.

    The first training batch sets each channel's unit. Each further size adds a ``BiMap``, a
    ``WishartBatchNorm`` and a ``ReEig``. A ``LogEig``, which absorbs the last ``ReEig``, and a
    linear layer end it. ``forward(x, domains)`` and ``adapt`` are as in ``WishartBatchNorm``.

    Args:
        sizes: the matrix sizes, which may not increase.
        n_classes: the number of logits.
        threshold: that of each ``ReEig``.
        process_group: synchronize batch statistics over this group.
        dispersion: normalize the dispersion too, in each ``WishartBatchNorm``.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> te.nn.SPDNet([3, 2], n_classes=4)(C).shape
        torch.Size([40, 4])

    Reference:
        Z. Huang and L. Van Gool, "A Riemannian network for SPD matrix learning", AAAI 2017.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        n_classes: int,
        threshold: float = 1e-4,
        process_group: Group = None,
        *,
        dispersion: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not len(sizes):
            raise InputError("sizes must hold at least the input's size, such as [22, 16].")
        place: Any = {"device": device, "dtype": dtype or torch.get_default_dtype()}
        layers: list[torch.nn.Module] = [ChannelScale(sizes[0], process_group, **place)]
        norm = partial(
            WishartBatchNorm, process_group=process_group, dispersion=dispersion, **place
        )
        for p_in, p_out in pairwise(sizes):
            if len(layers) > 1:
                layers += norm(p=p_in), ReEig(threshold)
            layers.append(BiMap(p_in, p_out, **place))
        p = sizes[-1]
        self.features = torch.nn.Sequential(*layers, norm(p=p), LogEig(threshold), Vectorize())
        count = p * p if place["dtype"].is_complex else p * (p + 1) // 2
        self.classifier = _RealLinear(count, n_classes, device, place["dtype"].to_real())

    def _features(self, x: Tensor, domains: Any, adapts: bool = False) -> Tensor:
        for layer in self.features:
            if isinstance(layer, WishartBatchNorm):
                x = (layer.adapt(x, domains) if adapts else layer)(x, domains)
            else:
                x = layer(x)
        return x

    @torch.no_grad()
    def adapt(self, x: Tensor, domains: ArrayLike | None = None) -> Self:
        """Set these domains' statistics from unlabelled matrices, and change nothing else."""
        modes = {layer: layer.training for layer in self.features.modules()}
        self.features.eval()
        try:
            self._features(x, domains, adapts=True)
        finally:
            for layer, mode in modes.items():
                layer.training = mode
        return self

    def forward(self, x: Tensor, domains: ArrayLike | None = None) -> Tensor:
        features = self.features(x) if domains is None else self._features(x, domains)
        if features.shape[-1] != self.classifier.in_features:
            raise InputError("A real network cannot be made complex. Build it with that dtype.")
        # A flat trial carries no evidence, and its logarithm would be only the floor's.
        features = features * trace(as_matrices(x).detach()).ne(0).unsqueeze(-1)
        return self.classifier(features.to(self.classifier.weight.dtype))
