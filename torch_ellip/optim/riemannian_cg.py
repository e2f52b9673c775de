"""Conjugate gradient as a torch optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._geoopt import ManifoldTensor
from ..errors import InputError, require_choice
from ..manifolds import ComplexEuclidean
from .conjugate_gradient import RULES, Search, Space, Vector, advance, aim

_FLAT = ComplexEuclidean()
_SHARED = ("rule", "max_iter", "tol", "restart")
# Steps in a row that move nothing beyond rounding, after which the search ends.
_IDLE_STEPS = 3


class RiemannianCG(torch.optim.Optimizer):
    """Nonlinear conjugate gradient on geoopt ``ManifoldParameter``s and plain parameters.

    As with ``torch.optim.LBFGS``, ``step`` takes a closure that computes the loss and calls
    ``backward``, and all parameters share one search and one device.

    Args:
        params: parameters or parameter groups; real or complex.
        lr: the relative step size of a group. The line search sets the overall size.
        rule: "hestenes-stiefel", "polak-ribiere" or "fletcher-reeves".
        max_iter: iterations per call of ``step``.
        tol: stop when the gradient's norm has fallen by this factor since the first step. By
            default the search goes on until rounding stops it.
        restart: also restart every so many iterations.

    Example:
        >>> x = torch.zeros(2, requires_grad=True)
        >>> optimizer = te.optim.RiemannianCG([x], tol=1e-4)
        >>> def closure():
        ...     loss = (x - 3).square().sum()
        ...     loss.backward()
        ...     return loss
        >>> first_loss = optimizer.step(closure)
        >>> optimizer.converged, x.detach().round()
        (True, tensor([3., 3.]))
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rule: str = "hestenes-stiefel",
        max_iter: int = 20,
        tol: float | None = None,
        restart: int | None = None,
    ) -> None:
        require_choice("rule", rule, RULES)
        if max_iter < 1 or (restart is not None and restart < 1) or (tol is not None and tol < 0):
            raise InputError("max_iter and restart must be at least 1, and tol non-negative.")
        defaults = {"lr": lr, "rule": rule, "max_iter": max_iter, "tol": tol, "restart": restart}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name in _SHARED:
            if param_group.get(name, self.defaults[name]) != self.defaults[name]:
                raise InputError(f"All groups share one search: pass {name} to the optimizer.")
        if not param_group.get("lr", self.defaults["lr"]) >= 0:
            raise InputError("lr must be non-negative.")
        super().add_param_group(param_group)

    @property
    def converged(self) -> bool:
        """Whether the last ``step`` ended at ``tol`` or at rounding, and not at ``max_iter``."""
        return any(memory.get("converged", False) for memory in self.state.values())

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Take up to ``max_iter`` iterations. Returns the loss before the first."""
        chosen = [
            (param, float(group["lr"]))
            for group in self.param_groups
            for param in group["params"]
            if param.requires_grad and group["lr"] > 0
        ]
        first_loss = self._call(closure)
        if not chosen:
            return first_loss
        params, rates = zip(*chosen)
        manifolds = [p.manifold if isinstance(p, ManifoldTensor) else _FLAT for p in params]
        space = Space(manifolds, rates, 0)

        def objective(point: Vector) -> tuple[Tensor, Vector]:
            _assign(params, point)
            try:
                return _read(params, self._call(closure))
            except (torch.linalg.LinAlgError, InputError):
                # The trial left the loss's domain, as a non-finite loss would say.
                return _read(params, torch.nan)

        settings, memory = self.param_groups[0], self.state[params[0]]
        search = self._resume(space, params, first_loss)
        tol = settings["tol"] or 0.0
        enough = tol**2 * memory.setdefault("first_norm2", float(search.gradient_norm2))
        count = memory.get("iterations", 0)
        last, idle = count + settings["max_iter"], 0
        try:
            while count < last and search.gradient_norm2 > enough and not search.stalled:
                restart = settings["restart"] is not None and (count + 1) % settings["restart"] == 0
                before = search.point
                search, accepted = advance(space, objective, search, settings["rule"], restart)
                if accepted:
                    count, idle = count + 1, idle + 1 if _same(before, search.point) else 0
                if idle == _IDLE_STEPS:
                    break
        finally:
            _assign(params, search.point)
        for param, direction in zip(params, search.direction):
            self.state[param]["direction"] = direction
        memory.update(iterations=count, curvature=float(search.curvature))
        is_done = search.gradient_norm2 <= enough or search.stalled or idle == _IDLE_STEPS
        memory.update(converged=bool(is_done))
        memory.update(noise=float(search.noise), loss=float(search.loss))
        return first_loss

    def _call(self, closure: Callable[[], Any]) -> Any:
        self.zero_grad()
        with torch.enable_grad():
            return closure()

    def _resume(self, space: Space, params: Vector, first_loss: Any) -> Search:
        point = tuple(param.detach().clone() for param in params)
        loss, euclidean = _read(params, first_loss)
        if all(param.grad is None for param in params):
            raise InputError("The closure left no gradient. Call loss.backward() in it.")
        gradient = space.gradient(point, euclidean)
        norm2 = space.inner(point, gradient)
        if not (loss + norm2).isfinite():
            raise InputError(
                "The loss or its gradient is NaN or infinite at the starting point. "
                "Start where both are finite."
            )
        memory = self.state[params[0]]
        noise = memory.get("noise", 0.0)
        # Another loss, such as the next minibatch's, has no use for the old direction.
        same = abs(float(loss) - memory.get("loss", torch.inf)) <= noise
        direction = tuple(
            self.state[param].get("direction", -g) if same else -g
            for param, g in zip(params, gradient)
        )
        curvature, noise = loss.new_tensor([memory.get("curvature", 0.0), noise * same])
        return aim(space, point, loss, gradient, direction, curvature, noise, norm2)


def _same(before: Vector, after: Vector) -> bool:
    return all(torch.allclose(x, y, 4 * torch.finfo(x.dtype).eps, 0) for x, y in zip(before, after))


def _assign(params: Vector, point: Vector) -> None:
    for param, value in zip(params, point):
        param.copy_(value)


def _read(params: Vector, loss: Any) -> tuple[Tensor, Vector]:
    gradient = tuple(torch.zeros_like(p) if p.grad is None else p.grad for p in params)
    value = torch.as_tensor(loss, dtype=torch.float64, device=params[0].device)
    return value.detach().reshape(()), gradient
