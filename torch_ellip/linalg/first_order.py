"""Make a hand-written gradient raise, and not mislead, when it is differentiated again."""

from typing import Any

import torch
from torch import Tensor


class _FirstOrder(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, source: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(
            "torch_ellip has no second derivatives of matrix functions and fits. "
            "Take finite differences of the gradient."
        )


def first_order(gradient: Tensor, source: Tensor) -> Tensor:
    """Tie ``gradient`` to the input it depends on.

    ``once_differentiable`` is not enough: it stays silent when the incoming gradient is constant.
    """
    return _FirstOrder.apply(gradient, source) if torch.is_grad_enabled() else gradient
