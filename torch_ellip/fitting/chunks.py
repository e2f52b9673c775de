"""Cut a batch into chunks that fit the cache, load them, and put their results back together."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._arrays import Array, as_companion, split_batch
from ..solver.loop import map_tensors, take
from .batch import Batch, Rows
from .problem import Problem
from .samples import Samples


def _chunk_size(batch: Batch) -> int:
    kind = batch.request.kind
    reals = max(batch.counts) * kind.footprint(batch.c, batch.p)
    reals += 2 * kind.block_factor * batch.c * batch.p**2
    size = max(1, kind.capacity(batch.device) // reals)
    if batch.ranks.size == 1 or batch.device.type == "cpu":
        return size
    # The ranks' GPUs may have unequal room.
    return int(batch.ranks.min(torch.tensor(size, device=batch.device)))


def chunks(
    batch: Batch, index: Tensor | None, columns: Any = ()
) -> Iterator[tuple[Array, Rows, Any]]:
    """The data, rows and ``columns`` of each chunk of the problems at ``index``, or of all."""
    if index is not None and not len(index):
        return
    size, device = _chunk_size(batch), batch.device
    rows = (batch.rows, columns) if index is None else take((batch.rows, columns), index)
    pieces: dict[int, tuple[Tensor, ...]] = {}

    def piece(x: Tensor, number: int) -> Tensor:
        # One split keeps the backward pass linear in the batch; a slice per chunk would not.
        if x.ndim and len(x) > size and id(x) not in pieces:
            pieces[id(x)] = x.split(size)
        return (pieces[id(x)][number] if id(x) in pieces else x).to(device)

    values = split_batch(batch.data, batch.shape, 1 + batch.request.kind.event_dims, size, index)
    for number, data in enumerate(values):
        own_rows, own_columns = map_tensors(functools.partial(piece, number=number), rows)
        yield data, own_rows, own_columns


def _shares(batch: Batch, size: int, weights: Tensor | None) -> Tensor | float:
    if weights is None:
        count: int = sum(batch.counts)
        return 1 / count if count else torch.zeros(size, 0, device=batch.device).double()
    mass = batch.ranks.sum(weights.sum(-1, keepdim=True))
    return weights / mass.masked_fill(mass == 0, 1)


def load_samples(
    batch: Batch, data: Array, rows: Rows, on_block: Callable[[int], object] | None = None
) -> Samples:
    """Samples of weight 0 may hold anything, so they are read as zeros."""
    kind, device, ranks, weights = batch.request.kind, batch.device, batch.ranks, rows.sample_weight
    share, hidden = _shares(batch, len(data), weights), None
    if weights is not None and (flags := weights == 0).any():
        hidden = flags
        if weights.requires_grad and torch.is_grad_enabled():
            # A sound sample of weight 0 still has a derivative in that weight.
            with torch.no_grad():
                faults = kind(data, share, None, device, ranks).defects(batch.settings.trusted)
            hidden = None if faults is None else flags & (faults > 0)
    return kind(data, share, hidden, device, ranks, on_block, rows.units)


def as_problem(batch: Batch, samples: Samples, rows: Rows) -> Problem:
    def tensor(value: Any) -> Any:
        return None if value is None else as_companion(value, "", torch.float64, samples.device)

    family, free = batch.family_with(tuple(map(tensor, rows.parameters))), batch.location == "joint"
    if not free:
        samples = samples.placed(rows.centre, batch.location == "mean", family.directional)
    logdet = samples.mean(samples.log_determinants()) if rows.n is None else None
    n, shrinkage = tensor(rows.n), tensor(rows.shrinkage)
    return Problem(samples, family, n, shrinkage, free, batch.request.structure, logdet, rows.rank)


def problems(batch: Batch, index: Tensor | None, columns: Any) -> Iterator[tuple[Problem, Any]]:
    """``chunks`` of problems that are known to be sound, loaded."""
    for data, rows, own in chunks(batch, index, columns):
        yield as_problem(batch, load_samples(batch, data, rows), rows), own


def where_true(flags: Tensor) -> Tensor | None:
    """An index for ``chunks``."""
    return None if flags.all() else flags.nonzero().squeeze(1)


def merged(whole: Any, index: Tensor | None, parts: list[Any], home: torch.device) -> Any:
    """``whole`` with the chunks' results at ``index``."""
    if not parts or parts[0] is None:
        return whole
    if isinstance(parts[0], tuple):
        fields = zip(whole or [None] * len(parts[0]), zip(*parts))
        items = [merged(old, index, list(new), home) for old, new in fields]
        return type(parts[0])(*items) if hasattr(parts[0], "_fields") else tuple(items)
    joined = parts[0].to(home) if len(parts) == 1 else torch.cat([x.to(home) for x in parts])
    return joined if index is None else whole.index_copy(0, index, joined.to(whole.dtype))
