"""Any positive definite scatter."""

from typing import Any

from torch import Tensor

from ..samples import Frame
from .base import Proposal, Structure, shape_residual


class Dense(Structure):
    """Its steps are made in the frame that the estimate whitens, so they are affine invariant."""

    is_dense = True

    def fewest(self, p: int) -> int:
        return p

    def freedom(self, p: int, c: int, rank: Any) -> int:
        return p + c * p * (p - 1) // 2

    def units(self, logs: Tensor) -> Tensor:
        return logs

    def start(self, scatter: Tensor, rank: Any) -> Proposal:
        return scatter, None

    def residual(self, whitened: Tensor, frame: Frame, rank: Any) -> Proposal:
        return shape_residual(whitened), None
