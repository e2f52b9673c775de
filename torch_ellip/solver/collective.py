"""Reductions over the ranks that share a problem's samples. With no group they do nothing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..errors import InputError


def _reduce(x: Tensor, operation: Any, group: Any) -> Tensor:
    x = x.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, operation, group)
    return x


def _same(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and ours == theirs
    # Ranks on different processors may round differently.
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, 1e-12, 0, equal_nan=True)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _reduce(x, dist.ReduceOp.SUM, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _Sum.apply(gradients[0], ctx.group), None


class Ranks:
    """As in SyncBatchNorm, each rank's data gets the gradient of the sum of all ranks' losses."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _Sum.apply(x, self.group)

    def mean(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self.sum(x) / self.size

    def max(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _reduce(x, dist.ReduceOp.MAX, self.group)

    def min(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _reduce(x, dist.ReduceOp.MIN, self.group)

    def joined(self, *rows: Tensor) -> tuple[list[Tensor], slice]:
        """Each tensor's rows from all the ranks, by sums alone, and where this rank's lie."""
        if self.size == 1:
            return list(rows), slice(None)
        own = torch.arange(self.size, device=rows[0].device) == self.rank
        counts = self.sum(own * len(rows[0])).tolist()
        before, after = sum(counts[: self.rank]), sum(counts[self.rank + 1 :])
        padded = (pad(x, (0, 0) * (x.ndim - 1) + (before, after)) for x in rows)
        return list(map(self.sum, padded)), slice(before, before + counts[self.rank])

    def gather[Result](self, value: Result) -> list[Result]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def require_same(self, arguments: dict[str, Any]) -> None:
        """Every rank must take the same steps, so all must describe the same problem."""
        own = {k: x.detach().cpu() if isinstance(x, Tensor) else x for k, x in arguments.items()}
        first, *others = self.gather(own)
        for rank, other in enumerate(others, 1):
            for name, value in first.items():
                if not _same(value, other.get(name)):
                    raise InputError(
                        "Every rank must pass the same batch shape, p, dtype and arguments; only "
                        f"the samples may differ. {name} is {value} on rank 0, and "
                        f"{other.get(name)} on rank {rank}."
                    )

    def together[Result](self, prepare: Callable[[], Result]) -> Result:
        """Run local checks, and raise on every rank if one fails, so that none waits forever."""
        if self.size == 1:
            return prepare()
        try:
            result = prepare()
        except Exception as error:
            self.gather(str(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise InputError(f"On rank {rank}: {message}")
        return result
