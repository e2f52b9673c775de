"""Fused formulas on records: nested tuples whose tensors have one row for each problem."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import Tensor

from ..symbols import Symbol
from .calls import fused


def _skeleton(tree: Any, leaves: list[Any]) -> Any:
    """The tree with ``...`` for each tensor, which goes to ``leaves``."""
    if isinstance(tree, Tensor | Symbol):
        leaves.append(tree)
        return ...
    if not isinstance(tree, tuple):
        return tree
    return tuple.__new__(type(tree), [_skeleton(x, leaves) for x in tree])


def _filled(skeleton: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(skeleton, tuple):
        return next(leaves) if skeleton is ... else skeleton
    return tuple.__new__(type(skeleton), [_filled(x, leaves) for x in skeleton])


def fused_rows[Formula: Callable[..., Any]](formula: Formula) -> Formula:
    """``fused``, for a formula that takes and returns such records."""

    @functools.lru_cache(maxsize=32)
    def flattened(skeleton: Any, ndims: tuple[int, ...]) -> tuple[Callable[..., Any], list[Any]]:
        returned = [None]

        @fused(*(max(ndim - 1, 0) for ndim in ndims))
        def on_leaves(*leaves: Any) -> tuple[Any, ...]:
            results: list[Any] = []
            returned[0] = _skeleton(formula(*_filled(skeleton, iter(leaves))), results)
            return tuple(results)

        return on_leaves, returned

    @functools.wraps(formula)
    def call(*arguments: Any) -> Any:
        leaves: list[Any] = []
        on_leaves, returned = flattened(_skeleton(arguments, leaves), tuple(x.ndim for x in leaves))
        results = on_leaves(*leaves)
        return _filled(returned[0], iter(results))

    return cast(Formula, call)
