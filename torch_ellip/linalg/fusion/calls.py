"""A call of a fused formula: to its kernel, to the torch code, or some matrices to each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..._precision import full_precision
from ...errors import InputError
from ..basics import can_compile, is_observed
from ..symbols import Symbol
from .plans import Layout, Plan, make_plan

_KEPT_PLANS = 256


class _Declined(Exception):
    pass


def decline(flags: Tensor) -> None:
    """Leave the flagged elements of the batch to the formula's ``rescue``."""
    if flags.any():
        raise _Declined(flags)


def _has_memory(x: Tensor) -> bool:
    """Whether x is all in plain memory: not wrapped by a transform, nor given a tangent."""
    if not x.is_cpu or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    try:
        return bool(x.data_ptr()) and unpack_dual(x).tangent is None
    except RuntimeError:
        return False


def _is_unobserved(x: Tensor) -> bool:
    return not is_observed() and can_compile(x.device)


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


class _Function(NamedTuple):
    formula: Callable[..., Any]
    events: Sequence[int]
    rescue: Callable[..., Any] | None
    plans: dict[Any, Plan | None]

    def plan(self, arguments: tuple[Any, ...]) -> Plan | None:
        tracked, key = torch.is_grad_enabled(), [torch.get_num_threads()]
        for x in arguments:
            if isinstance(x, Tensor):
                if not _has_memory(x):
                    return None
                x = (
                    x.shape,
                    x.stride(),
                    x.dtype,
                    tracked and x.requires_grad,
                    x.is_conj() or x.is_neg(),
                )
            key.append(x)
        try:
            return self.plans[tuple(key)]
        except KeyError:
            given = [
                Layout(*y) if isinstance(x, Tensor) else x
                for x, y in zip(arguments, cast(Any, key[1:]))
            ]
        if len(self.plans) >= _KEPT_PLANS:
            self.plans.clear()
        return self.plans.setdefault(tuple(key), make_plan(self.formula, self.events, given))

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        plan = self.plan(arguments) if _is_unobserved(arguments[0]) else None
        if plan is None:
            return self.in_torch(*arguments)
        trace, tensors = plan.trace, [x for x in arguments if isinstance(x, Tensor)]
        if trace.is_tracked:
            *results, declined = _Kernel.apply(self, plan, arguments, *tensors)
        else:
            results, declined = plan.run(tensors)
        if trace.has_flags:
            results = [x > 0 if own.is_flag else x for x, own in zip(results, trace.results)]
        found = tuple(results) if trace.is_tuple else results[0]
        if declined is None:
            return found
        flags = torch.from_numpy(declined)
        return self.completed(arguments, flags, lambda: found, self.rescue or self.in_torch)

    def in_torch(self, *arguments: Any) -> Any:
        try:
            with full_precision(arguments[0].device):
                return self.formula(*arguments)
        except _Declined as declined:
            (flags,) = declined.args
        assert self.rescue is not None
        own = (
            x.shape[: x.ndim - dims]
            for x, dims in zip(arguments, self.events)
            if isinstance(x, Tensor)
        )
        flags = flags.expand(torch.broadcast_shapes(*own))

        def others() -> Any:
            # Anew, since a NaN among the declined would reach the gradient.
            found = self.in_torch(*self.select(arguments, ~flags))
            whole = (
                x.new_zeros(flags.shape + x.shape[1:]).index_put((~flags,), x)
                for x in _as_tuple(found)
            )
            return tuple(whole) if isinstance(found, tuple) else next(whole)

        return self.completed(arguments, flags, others, self.rescue)

    def select(self, arguments: tuple[Any, ...], flags: Tensor) -> list[Any]:
        chosen = list(arguments)
        for k, (x, dims) in enumerate(zip(arguments, self.events)):
            if isinstance(x, Tensor) and x.ndim:
                chosen[k] = x.expand(flags.shape + x.shape[x.ndim - dims :])[flags]
        return chosen

    def completed(
        self,
        arguments: tuple[Any, ...],
        flags: Tensor,
        others: Callable[[], Any],
        rescue: Callable[..., Any],
    ) -> Any:
        """The results of the ``others``, with those of ``rescue`` where flagged."""
        with full_precision(flags.device):
            try:
                if not flags.all():
                    rescued, found = rescue(*self.select(arguments, flags)), others()
                    pairs = zip(_as_tuple(found), _as_tuple(rescued))
                    merged = (old.index_put((flags,), new) for old, new in pairs)
                    return tuple(merged) if isinstance(found, tuple) else next(merged)
            except InputError:
                pass  # The message must give the index in the whole batch.
            return rescue(*arguments)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: _Function, plan: Plan, arguments: Any, *tensors: Tensor) -> Any:
        results, declined = plan.run(tensors)
        count = len(plan.trace.outputs)
        ctx.function, ctx.plan, ctx.declined = function, plan, declined
        ctx.arguments = [... if isinstance(x, Tensor) else x for x in arguments]
        ctx.strides = [x.stride() for x in tensors]
        ctx.save_for_backward(*tensors, *results[count:])
        pairs = zip(results[:count], plan.trace.results)
        ctx.mark_non_differentiable(*(x for x, own in pairs if not own.requires_grad))
        return *results[:count], declined

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        kept, count, cotangents = ctx.saved_tensors, len(ctx.strides), cotangents[:-1]
        tensors, wanted = kept[:count], ctx.needs_input_grad[3:]
        plain = _is_unobserved(kept[0]) and all(map(_has_memory, cotangents))
        # A hook on saved tensors may have moved them.
        if torch.is_grad_enabled() or not plain or [x.stride() for x in tensors] != ctx.strides:
            found = _backward_in_torch(ctx, tensors, cotangents)
        else:
            found = ctx.plan.run_backward(tensors, (*cotangents, *kept[count:]))
            if ctx.declined is not None:
                for gradient in found:
                    gradient[torch.from_numpy(ctx.declined)] = 0
        # Autograd sums each over the axes that were broadcast.
        remaining = iter(found)
        return None, None, None, *(next(remaining) if w else None for w in wanted)


def _backward_in_torch(ctx: Any, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
    """This can be differentiated again, wherever the formula can."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or an input that was passed twice would get both gradients twice.
        aliases = [x.view_as(x) for x in tensors]
        remaining = iter(aliases)
        results = ctx.function.in_torch(
            *(next(remaining) if x is ... else x for x in ctx.arguments)
        )
        pairs = [(x, g) for x, g in zip(_as_tuple(results), cotangents) if x.requires_grad]
        leaves = [x for x, wanted in zip(aliases, ctx.needs_input_grad[3:]) if wanted]
        outputs, given = zip(*pairs)
        return torch.autograd.grad(outputs, leaves, given, create_graph=again, allow_unused=True)


def fused[Formula: Callable[..., Any]](
    *events: int, rescue: Callable[..., Any] | None = None
) -> Callable[[Formula], Formula]:
    """Let a kernel run a formula, which takes its arguments by position.

    ``events`` gives each leading argument's axes after those of the batch. The first is a tensor,
    and any that is not must be hashable. Each result must have the whole batch's shape.

    ``rescue`` takes the same arguments, for the matrices that the formula or its kernel declines.
    """

    def decorate(formula: Formula) -> Formula:
        function = _Function(formula, events, rescue, {})

        @functools.wraps(formula)
        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return formula(*arguments) if rescue is None else function.in_torch(*arguments)
            return formula(*arguments) if isinstance(arguments[0], Symbol) else function(arguments)

        return cast(Formula, call)

    return decorate
