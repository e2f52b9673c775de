"""Robust batch normalization."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arrays import double_dtype, without_autocast
from ..errors import InputError
from ..estimators.layer_centers import robust_center
from ..estimators.quick_center import quick_whitener
from ..families import DensityGenerator
from ..fitting.engine import eager
from ..linalg.basics import hermitian
from ..linalg.factor import whitener
from ..linalg.products import sandwich
from ..manifolds import PositiveDefinite
from ..solver.collective import Ranks
from .base import WishartLayer, as_matrices, promoted
from .running import FIRST_REACH, followed

# How many batches of one may lie between a checkpointed pass and its backward.
_REMEMBERED = 64


class WishartBatchNorm(WishartLayer):
    """Move the batch's robust centre to a learned bias, by one congruence.

    All leading dimensions count as the batch, and gradients pass through its centre. A batch of
    one, which would always map to the bias, uses the running centre.

    Args:
        p: the size of the matrices.
        n: the samples behind each matrix, for a ``family``; p by default.
        family: take this family's maximum likelihood centre. By default it is that of
            ``fit_center``, to about 1%.
        momentum: the running centre's rate. Its average is debiased, so the first batch sets it
            and the data's units do not matter. A batch much farther from it than the last ones is
            left out, until a few more show that the change lasts.
        affine: learn the bias. The parameter is ``bias_root``, whose square stays semidefinite
            under any optimizer.
        process_group: compute the centre over this group's ranks, as ``SyncBatchNorm`` does.
    """

    bias_root: Tensor | None
    running_center: Tensor
    running_reach: Tensor
    num_batches_tracked: Tensor
    _used: tuple[tuple[Tensor, Tensor], ...] = ()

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
        self.register_buffer("running_reach", identity.real.new_full((), FIRST_REACH))
        self.register_buffer(
            "num_batches_tracked", torch.zeros((), dtype=torch.long, device=device)
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.running_center.zero_().diagonal().fill_(1)
        self.running_reach.fill_(FIRST_REACH)
        self.num_batches_tracked.zero_()
        if self.bias_root is not None:
            self.bias_root.copy_(self.running_center)

    def _added_buffers(self, stored: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
        center = stored("running_center")
        return {} if center is None else {"running_reach": center.real.new_full((), FIRST_REACH)}

    @torch.no_grad()
    def _track(self, frame: Tensor) -> None:
        self.num_batches_tracked += 1
        wide = double_dtype(frame.dtype)
        state = self.running_center.to(wide), self.running_reach.real.double()
        center, reach = followed(
            *state, frame.to(wide), self.num_batches_tracked.double(), self.momentum
        )
        self.running_center.copy_(center)
        self.running_reach.copy_(reach)

    @eager
    def _batch_whitener(self, flat: Tensor, ranks: Ranks) -> Tensor | None:
        """None for a batch that is empty or all zero."""
        n, family = self._model(flat)
        if family is None and (frame := quick_whitener(flat, ranks)) is not None:
            return frame
        center = robust_center(flat, n, family, process_group=self.process_group)
        return center.whitener if center.empty is None else None

    def _whitener(self, flat: Tensor) -> Tensor:
        ranks = Ranks(self.process_group) if self.training else None
        if ranks is not None and (frame := self._batch_whitener(flat, ranks)) is not None:
            if self._learns:
                self._track(frame)
            if len(flat) > 1 or ranks.size > 1:
                return frame
        frame = whitener(self.running_center.to(double_dtype(flat.dtype)))
        return self._as_first_used(flat, frame) if self.training else frame

    @eager
    def _as_first_used(self, flat: Tensor, frame: Tensor) -> Tensor:
        """A checkpoint repeats a pass, maybe after later ones have moved the running centre."""
        if len(flat) != 1:
            return frame
        if self._learns:
            self._used = (*self._used[1 - _REMEMBERED :], (flat.detach().clone(), frame))
            return frame
        alike = (pair for pair in reversed(self._used) if pair[0].device == flat.device)
        return next((used for x, used in alike if torch.equal(x, flat)), frame)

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
