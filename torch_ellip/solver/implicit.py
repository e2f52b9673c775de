"""The one implicit backward pass: gradients through the root of an equation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from ..errors import ConvergenceError
from ..linalg.first_order import first_order
from .collective import Ranks

Equation = Callable[[Tensor], Tensor]

_RESTART = 40
_MAX_ITER = 4000


def _solve(operator: Equation, target: Tensor, tolerance: Tensor) -> Tensor:
    """Solve operator(v) = target for each row, by restarted conjugate residuals.

    The operator is not symmetric for estimators that minimize nothing.
    """
    scale = target.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(target.dtype).tiny)
    residual, solution = target / scale, torch.zeros_like(target)
    directions = images = target.new_empty(len(target), 0, target.shape[1])
    for count in range(_MAX_ITER):
        going = vector_norm(residual, dim=-1) > tolerance
        if not going.any():
            return solution * scale
        direction, image = residual, operator(residual)
        if count % _RESTART:
            overlap = image.unsqueeze(1) @ images.mT
            direction = direction - (overlap @ directions).squeeze(1)
            image = image - (overlap @ images).squeeze(1)
        else:
            directions, images = directions[:, :0], images[:, :0]
        inverse = torch.where(going, vector_norm(image, dim=-1).reciprocal(), 0).unsqueeze(-1)
        direction, image = direction * inverse, image * inverse
        length = vecdot(residual, image).unsqueeze(-1)
        solution = torch.addcmul(solution, length, direction)
        residual = torch.addcmul(residual, length, image, value=-1)
        directions = torch.cat([directions, direction.unsqueeze(1)], 1)
        images = torch.cat([images, image.unsqueeze(1)], 1)
    raise ConvergenceError(
        "The gradient of a fit did not converge: its solution is nearly degenerate. "
        "Add samples or shrinkage."
    )


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(value: Tensor, equation: Equation, tolerance: Tensor, ranks: Ranks) -> Tensor:
        return torch.zeros_like(value)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        value, ctx.equation, ctx.tolerance, ctx.ranks = inputs
        ctx.save_for_backward(value)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (source,) = ctx.saved_tensors
        # A graph of its own: walking the caller's again would repeat a checkpoint's recomputation.
        with torch.enable_grad():
            offset = torch.zeros_like(gradients[0]).requires_grad_()
            value = ctx.equation(offset)

        def operator(v: Tensor) -> Tensor:
            return -ctx.ranks.mean(torch.autograd.grad(value, offset, v, retain_graph=True)[0])

        with torch.no_grad():
            solution = _solve(operator, ctx.ranks.mean(gradients[0]), ctx.tolerance)
        return first_order(solution, source), None, None, None


def root_offset(value: Tensor, equation: Equation, tolerance: Tensor, ranks: Ranks) -> Tensor:
    """Zeros ``(B, m)`` that carry the derivative of the root z of ``equation(z) = 0``.

    z is an offset from a solution already found. ``value`` is ``equation(0)``, with its graph to
    the inputs. The equation should be scaled so that its Jacobian is near −I.
    """
    return _Root.apply(value, equation, tolerance, ranks)
