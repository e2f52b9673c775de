"""How tensors of given shapes and strides go through a formula's programs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.program import Launch, Program
from ...kernels.records import WIDTH
from ..threads import team
from .tracing import Operand, Result, Traced, traced

# Past this, a register's worth of matrices is far larger than the cache.
_LARGEST = 160
_PRECISIONS = {torch.float32, torch.complex64}, {torch.float64, torch.complex128}
_CPU = torch.device("cpu")


class Layout(NamedTuple):
    """All that a plan depends on, of one tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    # A conjugate or negative that torch has not yet applied.
    is_lazy: bool


def _contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, _contiguous(shape)))


def _spread(shape: Sequence[int], strides: Sequence[int], batch: Sequence[int]) -> list[int]:
    """Strides for each axis of the batch, 0 where it is broadcast."""
    return [0] * (len(batch) - len(shape)) + [s * (n > 1) for n, s in zip(shape, strides)]


def _axes(batch: Sequence[int], strides: list[list[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The batch's sizes, with the operands' strides and then the results', in the fewest axes."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for size, own in zip(batch, zip(*strides, _contiguous(batch))):
        if axes and axes[-1][1] == tuple(size * stride for stride in own):
            axes[-1] = axes[-1][0] * size, own
        elif size > 1:
            axes.append((size, own))
    return axes


class Plan:
    """``copies`` has a shape to copy to, for each operand that cannot be read where it lies."""

    def __init__(
        self,
        trace: Traced,
        batch: tuple[int, ...],
        strides: list[list[int]],
        copies: dict[int, Any],
    ) -> None:
        self.trace, self.batch, self.copies, self.count = trace, batch, copies, math.prod(batch)
        axes = [(1, (0,) * (len(strides) + 1))] * 2 + _axes(batch, strides)
        lanes = WIDTH << (trace.trace.precision == torch.float32)
        self.outer, self.inner = min(
            axes[-2:], axes[:-3:-1], key=lambda x: x[0][0] * -(-x[1][0] // lanes)
        )
        self.results = [(batch + x.event, x.dtype) for x in trace.results]
        self.forward = self._launch(trace.forward_program, [Result((), trace.trace.precision)])
        self._backward: Launch | None = None

    def _launch(self, program: Program, last: Sequence[Operand | Result]) -> Launch:
        *given, rows = zip(self.outer[1], self.inner[1])
        sizes = (math.prod(x.event) * x.dtype.itemsize for x in (*self.trace.results, *last))
        strides = given + [(rows[0] * size, rows[1] * size) for size in sizes]
        return Launch(program, self.outer[0], self.inner[0], strides, team())

    def _readable(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.copies:
            return tensors
        return [
            x.detach().resolve_conj().resolve_neg().expand(self.copies[k]).contiguous()
            if k in self.copies
            else x
            for k, x in enumerate(tensors)
        ]

    def run(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], np.ndarray | None]:
        """The results with what is saved, and the flags of declined matrices if there are any."""
        tensors = self._readable(tensors)
        results = [torch.empty(shape, dtype=dtype, device=_CPU) for shape, dtype in self.results]
        flags = self.forward([x.data_ptr() for x in (*tensors, *results)])
        return results, None if flags is None else flags.reshape(self.batch)

    def run_backward(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        """A gradient for each element of the batch, in each operand that requires one."""
        wanted = [x for x in self.trace.operands if x.requires_grad]
        if self._backward is None:
            self._backward = self._launch(self.trace.backward_program, wanted)
        given = [x.resolve_conj().resolve_neg().contiguous() for x in cotangents]
        found = [torch.empty(self.batch + x.event, dtype=x.dtype, device=_CPU) for x in wanted]
        arrays = *self._readable(tensors), *given, *found
        self._backward([x.data_ptr() for x in arrays])
        return found


class _Reading(NamedTuple):
    """How a program reads one tensor: by these bytes along the batch, maybe from a copy."""

    operand: Operand
    strides: list[int]
    copy: tuple[int, ...] | None


def _reading(x: Layout, dims: int, batch: tuple[int, ...]) -> _Reading:
    cut = len(x.shape) - dims
    event, own = tuple(x.shape[cut:]), x.strides[cut:]
    by_rows = not x.is_lazy and _is_dense(event, own)
    by_columns = not (x.is_lazy or by_rows) and _is_dense(event[::-1], own[::-1])
    copy = None if by_rows or by_columns else x.shape
    steps = _spread(x.shape[:cut], x.strides if copy is None else _contiguous(copy), batch)
    shared = math.prod(batch) > 1 and not any(steps)
    operand = Operand(event, x.dtype, by_columns, shared, x.requires_grad)
    return _Reading(operand, [step * x.dtype.itemsize for step in steps], copy)


def _from_whole_copy(operand: Operand, batch: tuple[int, ...]) -> _Reading:
    size = math.prod(operand.event) * operand.dtype.itemsize
    strides = [step * size for step in _contiguous(batch)]
    return _Reading(operand._replace(by_columns=False), strides, batch + operand.event)


def _batch_of(layouts: list[tuple[Layout, int]]) -> tuple[int, ...] | None:
    """None for what kernels do not take, and for errors, which the torch code reports."""
    dtypes = {x.dtype for x, _ in layouts}
    if not any(dtypes <= own for own in _PRECISIONS):
        return None
    for x, dims in layouts:
        if len(x.shape) < dims or 0 in x.shape or (dims == 2 and max(x.shape[-2:]) > _LARGEST):
            return None
    try:
        return np.broadcast_shapes(*(x.shape[: len(x.shape) - dims] for x, dims in layouts))
    except ValueError:
        return None


def make_plan(
    formula: Callable[..., Any], events: Sequence[int], arguments: Sequence[Any]
) -> Plan | None:
    """None where no kernel applies, or torch is faster. Each tensor is given as its ``Layout``."""
    layouts = [(x, dims) for x, dims in zip(arguments, events) if isinstance(x, Layout)]
    if (batch := _batch_of(layouts)) is None:
        return None
    readings = [_reading(x, dims, batch) for x, dims in layouts]
    if len(_axes(batch, [x.strides for x in readings])) > 2:
        readings = [x if x.operand.shared else _from_whole_copy(x.operand, batch) for x in readings]
    operands = (x.operand for x in readings)
    trace = traced(
        formula, tuple(next(operands) if isinstance(x, Layout) else x for x in arguments)
    )
    if trace is None:
        return None
    copies = {k: x.copy for k, x in enumerate(readings) if x.copy is not None}
    plan = Plan(trace, batch, [x.strides for x in readings], copies)
    return plan if plan.forward.beats_torch() else None
