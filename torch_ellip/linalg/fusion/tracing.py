"""From a formula to its programs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...kernels.graph import Node, Untraceable, View
from ...kernels.program import Program, make_program
from ..symbols import Symbol, Trace


class Operand(NamedTuple):
    """What a program depends on, of one tensor argument."""

    event: tuple[int, ...]
    dtype: torch.dtype
    by_columns: bool
    shared: bool
    requires_grad: bool


class Result(NamedTuple):
    event: tuple[int, ...]
    dtype: torch.dtype
    is_flag: bool = False
    requires_grad: bool = False


def _pull_back(outputs: list[tuple[Symbol, Symbol]], leaves: list[Symbol]) -> list[Symbol]:
    """The leaves' cotangents, from those of the outputs."""
    trace = leaves[0].trace
    trace.records = False
    cotangents: dict[int, Symbol] = {}

    def add(x: Symbol, g: Symbol) -> None:
        g = g.fitted_to(x)
        cotangents[id(x)] = cotangents[id(x)] + g if id(x) in cotangents else g

    for output, cotangent in outputs:
        add(output, cotangent)
    for symbol in reversed(trace.tape):
        for source, pull in symbol.sources if id(symbol) in cotangents else ():
            add(source, pull(cotangents[id(symbol)]))
    return [cotangents.get(id(x), x.new_full((), 0)).fitted_to(x) for x in leaves]


class Traced:
    """Arrays are numbered: operands, results, what is saved, and then flags or gradients.

    In the backward program the results' places hold their cotangents.
    """

    def __init__(self, formula: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.operands = [x for x in arguments if isinstance(x, Operand)]
        self.trace = Trace(self.operands[0].dtype.to_real())
        self.leaves = [self._load(k, *x) for k, x in enumerate(self.operands)]
        leaves = iter(self.leaves)
        returned = formula(*(next(leaves) if isinstance(x, Operand) else x for x in arguments))
        self.is_tuple = isinstance(returned, tuple)
        self.outputs: list[Symbol] = list(returned) if self.is_tuple else [returned]
        real = self.trace.precision
        self.results = [
            Result(x.shape, real if x.is_flag else x.dtype, x.is_flag, x.requires_grad)
            for x in self.outputs
        ]
        self.is_tracked = any(x.requires_grad for x in self.outputs)
        self.has_flags = any(x.is_flag for x in self.outputs)
        # The backward program computes everything again, except the decompositions.
        self.saved = self.trace.graph.decompositions() if self.is_tracked else []
        self.results += [Result(node.whole()[1:3], real) for node in self.saved]
        guards = self.trace.guards
        self.declined: View | None = (
            functools.reduce(Symbol.__or__, guards).parts[0] if guards else None
        )

    def _load(
        self,
        number: int,
        event: tuple[int, ...],
        dtype: torch.dtype,
        by_columns: bool,
        shared: bool,
        tracked: bool,
    ) -> Symbol:
        rows, columns = event[::-1] if by_columns else (1, 1, *event)[-2:]
        parts = self.trace.graph.load(number, rows, columns, 1 + dtype.is_complex, shared)
        parts = tuple(x.transposed() for x in parts) if by_columns else parts
        leaf = Symbol(self.trace, parts, len(event))
        leaf.requires_grad = tracked
        return leaf

    @functools.cached_property
    def forward_program(self) -> Program:
        stored = [x.parts for x in self.outputs] + [(node.whole(),) for node in self.saved]
        stores = dict(enumerate(stored, len(self.leaves)))
        return make_program(self.trace.precision == torch.float32, {}, stores, self.declined)

    @functools.cached_property
    def backward_program(self) -> Program:
        first, real = len(self.leaves), self.trace.precision
        pairs = [
            (x, self._load(k, x.shape, x.dtype, False, False, False))
            for k, x in enumerate(self.outputs, first)
            if x.requires_grad
        ]
        gradients = _pull_back(pairs, [x for x in self.leaves if x.requires_grad])
        loads: dict[Node, int] = {x: k for k, x in enumerate(self.saved, first + len(self.outputs))}
        stores = dict(enumerate((x.parts for x in gradients), first + len(self.results)))
        return make_program(real == torch.float32, loads, stores)


@functools.lru_cache(maxsize=512)
def traced(formula: Callable[..., Any], arguments: tuple[Any, ...]) -> Traced | None:
    """``arguments`` has an ``Operand`` for each tensor."""
    try:
        return Traced(formula, arguments)
    except Untraceable:
        return None
