"""The one implicit backward pass: gradients through the root of an equation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.linalg import vector_norm

from ..errors import ConvergenceError, InputError
from ..linalg.first_order import first_order
from .collective import Ranks

Equation = Callable[[Tensor], Tensor]

UNSOLVED_ADJOINT = (
    "The gradient of a fit did not converge: its solution is nearly degenerate. "
    "Add samples or shrinkage."
)
_RESTART = 40
_MAX_ITER = 4000


def refuse_transforms(data: Any) -> None:
    dual = isinstance(data, Tensor) and unpack_dual(data).tangent is not None
    if dual or torch._C._are_functorch_transforms_active():
        raise InputError(
            "An iterative fit cannot run under torch.func or in forward mode. Put a batch in the "
            "leading dimensions, and take gradients with backward or torch.autograd.grad."
        )


def solve_linear(operator: Equation, target: Tensor, tolerance: Tensor | float) -> Tensor:
    """Solve operator(v) = target for each row, by restarted conjugate residuals.

    The operator is not symmetric for estimators that minimize nothing.
    """
    scale = target.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(target.dtype).tiny)
    residual, solution = target / scale, torch.zeros_like(target)
    earlier: list[tuple[Tensor, Tensor]] = []
    for _ in range(_MAX_ITER):
        going = vector_norm(residual, dim=-1, keepdim=True) > tolerance
        if not going.any():
            return solution * scale
        direction, image = residual, operator(residual)
        for old_direction, old_image in earlier:
            overlap = (image * old_image).sum(-1, keepdim=True)
            direction = torch.addcmul(direction, overlap, old_direction, value=-1)
            image = torch.addcmul(image, overlap, old_image, value=-1)
        inverse = torch.where(going, vector_norm(image, dim=-1, keepdim=True).reciprocal(), 0.0)
        direction, image = direction * inverse, image * inverse
        length = (residual * image).sum(-1, keepdim=True)
        solution = torch.addcmul(solution, length, direction)
        residual = torch.addcmul(residual, length, image, value=-1)
        earlier = [*earlier, (direction, image)] if len(earlier) < _RESTART else []
    raise ConvergenceError(UNSOLVED_ADJOINT)


def adjoint_of(equation: Equation, tolerance: Tensor | float, ranks: Ranks) -> Equation:
    """The ``adjoint`` of an equation in rows ``(B, m)``, scaled so that its Jacobian is near −I."""

    def adjoint(target: Tensor) -> Tensor:
        # A graph of its own: walking the caller's again would repeat a checkpoint's recomputation.
        with torch.enable_grad():
            offset = torch.zeros_like(target).requires_grad_()
            value = equation(offset)

        def operator(v: Tensor) -> Tensor:
            return -ranks.mean(torch.autograd.grad(value, offset, v, retain_graph=True)[0])

        return solve_linear(operator, target, tolerance)

    return adjoint


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, adjoint: Equation, ranks: Ranks) -> Tensor:
        ctx.adjoint, ctx.ranks = adjoint, ranks
        ctx.save_for_backward(value)
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        with torch.no_grad():
            solution = ctx.adjoint(ctx.ranks.mean(gradients[0]))
        return first_order(solution, *ctx.saved_tensors), None, None


def root_offset(value: Tensor, adjoint: Equation, ranks: Ranks) -> Tensor:
    """Zeros that carry the derivative of an equation's root, as an offset from one already found.

    ``value`` is the equation there, with its graph to the inputs. ``adjoint`` solves −Jᵀ·v = target
    for the equation's Jacobian J in the offset.
    """
    return _Root.apply(value, adjoint, ranks)
