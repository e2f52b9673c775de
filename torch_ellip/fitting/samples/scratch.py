"""Work arrays that are reused from pass to pass."""

import torch
from torch import Tensor


class Scratch:
    """The allocator often returns a freed block to the system, and faulting it in again costs
    several times the arithmetic done on it.

    Only code in inference mode, which keeps no block for a gradient, gets buffers.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def out(self, purpose: str, like: Tensor, contiguous: bool = False) -> Tensor | None:
        """An ``out`` with the shape and layout of a dense ``like``, or None to allocate."""
        if like.numel() < 2**14 or not torch.is_inference_mode_enabled():
            return None
        if purpose not in self._buffers or len(self._buffers[purpose]) < like.numel():
            self._buffers[purpose] = like.new_empty(like.numel())
        flat = self._buffers[purpose][: like.numel()]
        return flat.view(like.shape) if contiguous else flat.as_strided(like.shape, like.stride())
