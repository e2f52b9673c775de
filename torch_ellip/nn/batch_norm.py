"""Robust batch normalization."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import double_dtype, without_autocast
from ..errors import InputError
from ..estimators.centers import robust_center
from ..families import DensityGenerator
from ..linalg.basics import hermitian
from ..linalg.factor import whitener
from ..linalg.products import sandwich
from ..manifolds import PositiveDefinite
from ..solver.collective import Ranks
from .base import WishartLayer, as_matrices, promoted


class WishartBatchNorm(WishartLayer):
    """Move the batch's robust centre to a learned bias, by one congruence.

    All leading dimensions count as the batch, and gradients pass through its centre. A batch of
    one, which would always map to the bias, uses the running centre.

    Args:
        p: the size of the matrices.
        n: the samples behind each matrix; p by default.
        family: by default Student with ν = c·n·p/4.
        momentum: the running centre's rate. Its average is debiased, so the first batch sets it
            and the data's units do not matter.
        affine: learn the bias. The parameter is ``bias_root``, whose square stays semidefinite
            under any optimizer.
        process_group: compute the centre over this group's ranks, as ``SyncBatchNorm`` does.
    """

    bias_root: Tensor | None
    running_center: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        p: int,
        n: float | None = None,
        family: DensityGenerator | None = None,
        momentum: float = 0.1,
        affine: bool = True,
        process_group: Any = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(n, family)
        if not 0 < momentum <= 1:
            raise InputError(f"momentum must lie in (0, 1]; got {momentum}.")
        self.p, self.momentum, self.process_group = p, momentum, process_group
        identity = torch.eye(p, device=device, dtype=dtype)
        if affine:
            self._register_on_manifold("bias_root", identity.clone(), PositiveDefinite())
        else:
            self.register_parameter("bias_root", None)
        self.register_buffer("running_center", identity)
        self.register_buffer(
            "num_batches_tracked", torch.zeros((), dtype=torch.long, device=device)
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.running_center.zero_().diagonal().fill_(1)
        self.num_batches_tracked.zero_()
        if self.bias_root is not None:
            self.bias_root.copy_(self.running_center)

    @torch.no_grad()
    def _track(self, center: Tensor) -> None:
        self.num_batches_tracked += 1
        rate = self.momentum / (1 - (1 - self.momentum) ** self.num_batches_tracked.double())
        rate = rate.masked_fill(self.num_batches_tracked == 1, 1)
        self.running_center.copy_(self.running_center * (1 - rate) + center * rate)

    def _whitener(self, flat: Tensor) -> Tensor:
        if self.training:
            center = robust_center(flat, *self._model(flat), process_group=self.process_group)
            if center.empty is None:
                self._track(center.value)
                if len(flat) > 1 or Ranks(self.process_group).size > 1:
                    return center.whitener
        return whitener(self.running_center.to(double_dtype(flat.dtype)))

    def forward(self, x: Tensor) -> Tensor:
        x, stored = promoted(as_matrices(x, self.p), self.running_center)
        if stored.is_complex() and not self.running_center.is_complex():
            raise InputError(f"The input is complex. Build this layer with dtype={x.dtype}.")
        flat = x.reshape(-1, self.p, self.p)
        with without_autocast(x.device):
            factor = self._whitener(flat).mH.to(x.dtype)
            if self.bias_root is not None:
                factor = factor @ hermitian(self.bias_root.to(x.dtype))
            return sandwich(flat, factor).view(x.shape)

    def extra_repr(self) -> str:
        return f"{self.p}, momentum={self.momentum}"
