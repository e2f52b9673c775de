"""Distances between all the pairs from two sets of positive definite matrices."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._arrays import as_companion, as_tensor, broadcast_shapes, require_memory, require_square
from ..errors import InputError
from ..linalg.basics import is_traced
from ..linalg.defects import are_positive_definite, factorize
from . import affine

# The entries of all the pairs in one block.
_BLOCK = 2**21


def _as_set(points: Any, name: str) -> Tensor:
    points = as_tensor(points, name)
    require_square(points.shape, name)
    if points.ndim < 3:
        raise InputError(
            f"{name} must be a set (..., K, p, p); got {tuple(points.shape)}. "
            f"For one matrix, pass {name}[None]."
        )
    return points


def _checked_parts(points: Tensor, name: str, size: int) -> tuple[Tensor, ...]:
    parts = points.split(size, -3)
    if not all(are_positive_definite(part.detach()).all() for part in parts):
        factorize(points, name, True)
    return parts


def _block(x: Tensor, y: Tensor, shape: Any, scale: Any, squared: bool) -> Tensor:
    return affine.distance(x.unsqueeze(-3), y.unsqueeze(-4), shape, scale, squared)


def _mirrored(distances: Tensor) -> Tensor:
    upper = distances.triu(1)
    return upper + upper.mT


def pairwise_distances(x: Any, y: Any, metric: Callable[[Tensor], Any], squared: bool) -> Tensor:
    x, alone = _as_set(x, "x"), y is None
    y = x if alone else _as_set(y, "y")
    dtype, p = torch.promote_types(x.dtype, y.dtype), x.shape[-1]
    if y.shape[-1] != p:
        raise InputError(f"x has {p} channels and y has {y.shape[-1]}. Give both the same.")
    x, y = x.to(dtype), as_companion(y, "y", dtype, x.device)
    weights = [w[..., None, None] if isinstance(w, Tensor) else w for w in metric(x)]
    of_metric = tuple(getattr(weights[0], "shape", ()))[:-2]
    batch = broadcast_shapes(x=x.shape[:-3], y=y.shape[:-3], metric=of_metric)
    shape = (*batch, x.shape[-3], y.shape[-3])
    require_memory(
        math.prod(shape) * dtype.to_real().itemsize, x.device, "The result", "Pass fewer points."
    )

    pairs = max(1, _BLOCK // (p * p * max(1, batch.numel())))
    # Whole registers of pairs; and among one set, enough blocks to skip nearly half of them.
    side = min(math.isqrt(pairs), max(16, shape[-1] // 8) if alone else max(1, shape[-2]))
    height = side - side % 16 if side > 16 else side
    rows = _checked_parts(x, "x", height)
    columns = (
        rows
        if alone
        else _checked_parts(y, "y", max(1, pairs // height // 16 * 16 or pairs // height))
    )
    tracked = torch.is_grad_enabled() and any(
        getattr(z, "requires_grad", False) for z in (x, y, *weights)
    )

    def band(i: int) -> Iterator[Tensor]:
        for part in columns[i if alone else 0 :]:
            arguments: Any = rows[i], part, *weights, squared
            yield (
                checkpoint(_block, *arguments, use_reentrant=False)
                if tracked and not is_traced()
                else _block(*arguments)
            )

    if tracked:
        bands = [torch.cat(list(band(i)), -1) for i in range(len(rows))]
        found = torch.cat(
            [torch.nn.functional.pad(b, (shape[-1] - b.shape[-1], 0)) for b in bands], -2
        )
        return _mirrored(found) if alone else found
    found = x.new_empty(shape, dtype=dtype.to_real())
    for i in range(len(rows)):
        top = i * height
        left, own = top if alone else 0, slice(top, top + height)
        for block in band(i):
            if alone and left == top:
                block = _mirrored(block)
            span = slice(left, left := left + block.shape[-1])
            found[..., own, span] = block
            if alone:
                found[..., span, own] = block.mT
    return found
