"""The bilinear map."""

import torch
from torch import Tensor

from .._precision import full_precision
from .._typing import Device
from ..errors import InputError
from ..linalg.factor import orthonormalize
from ..linalg.products import sandwich
from ..manifolds import Stiefel
from .base import Layer, as_matrices, promoted


class BiMap(Layer):
    """x ↦ Wᴴ·x·W, for a W of shape ``(p_in, p_out)`` with orthonormal columns.

    ``weight`` is a ``ManifoldParameter`` on ``Stiefel``. W is its orthonormalization, which changes
    nothing under a Riemannian optimizer and makes any other optimizer correct too.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> te.nn.BiMap(3, 2)(C).shape
        torch.Size([40, 2, 2])

    Reference:
        Z. Huang and L. Van Gool, "A Riemannian network for SPD matrix learning", AAAI 2017.
    """

    weight: Tensor

    def __init__(
        self, p_in: int, p_out: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        if not 1 <= p_out <= p_in:
            raise InputError(
                f"BiMap needs 1 ≤ p_out ≤ p_in, or its output is singular; got {p_in} to {p_out}."
            )
        self.p_in, self.p_out = p_in, p_out
        weight = torch.empty(p_in, p_out, device=device, dtype=dtype)
        self._register_on_manifold("weight", weight, Stiefel())
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        self.weight.copy_(Stiefel().projx(torch.randn_like(self.weight, dtype=dtype)))

    def forward(self, x: Tensor) -> Tensor:
        x, weight = promoted(as_matrices(x, self.p_in), self.weight)
        with full_precision(x.device):
            mapped = sandwich(x.reshape(-1, self.p_in, self.p_in), orthonormalize(weight))
        return mapped.view(*x.shape[:-2], self.p_out, self.p_out)

    def extra_repr(self) -> str:
        return f"{self.p_in}, {self.p_out}"
