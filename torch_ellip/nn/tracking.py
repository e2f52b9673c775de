"""Where batch normalization keeps its running statistics, with domains and without."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..fitting.engine import eager
from ..linalg.basics import identity_like, trace
from .base import WishartLayer
from .domains import DomainTable
from .running import FIRST_REACH, Running

# How many small batches may lie between a checkpointed pass and its backward.
_REMEMBERED = 64


class TrackingLayer(WishartLayer):
    """Labels of None stand for the statistics of input with no domains, which are buffers."""

    p: int
    running_center: Tensor
    running_reach: Tensor
    num_batches_tracked: Tensor
    running_log_dispersion: Tensor
    dispersion = False
    _domains: DomainTable | None = None
    _replays: tuple[tuple[Tensor, Running], ...] = ()

    def _register_statistics(self, identity: Tensor, dispersion: bool) -> None:
        fresh, self.dispersion = Running.fresh(identity), dispersion
        self.register_buffer("running_center", fresh.center)
        self.register_buffer("running_reach", fresh.reach)
        self.register_buffer("num_batches_tracked", fresh.batches)
        if dispersion:
            self.register_buffer("running_log_dispersion", fresh.log_dispersion)

    def _added_buffers(self, stored: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
        center = stored("running_center")
        return {} if center is None else {"running_reach": center.real.new_full((), FIRST_REACH)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._domains is not None:
            destination.update(self._domains.state(prefix))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        table = DomainTable.taken_from(state, prefix)
        super()._load_from_state_dict(*args, **kwargs)
        if getattr(state.get(prefix + "running_center"), "shape", None) == (self.p, self.p):
            self._domains = table and table.like(self._fresh())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        table = self._domains
        is_kept = table is not None and not table.running.batches.is_meta
        self._domains = table.like(self._fresh()) if table and is_kept else None
        return self

    def _fresh(self, *shape: int) -> Running:
        return Running.fresh(identity_like(self.running_center), *shape)

    def _table(self, new: list[int]) -> DomainTable:
        return (self._domains or DomainTable((), self._fresh(0))).including(new, self._fresh)

    def _read(self, labels: list[int] | None) -> Running:
        if labels is not None:
            return self._table(labels if self.training else []).read(labels)
        if self._domains is not None and not (self.training or self.num_batches_tracked):
            raise InputError(
                "This layer has statistics only for domains, so pass domains. Or call adapt(x) "
                "first, to set those that it uses without them."
            )
        reach = self.running_reach.real
        dispersion = self.running_log_dispersion.real if self.dispersion else reach
        return Running(self.running_center, reach, self.num_batches_tracked, dispersion)

    @torch.no_grad()
    def _write(self, labels: list[int] | None, running: Running) -> None:
        if labels is not None:
            self._domains = self._table(labels).written(labels, running)
            return
        self.running_center.copy_(running.center)
        self.running_reach.copy_(running.reach)
        self.num_batches_tracked.copy_(running.batches)
        if self.dispersion:
            self.running_log_dispersion.copy_(running.log_dispersion)

    @eager
    def _remember(self, flat: Tensor, running: Running) -> None:
        """The traces stand for the batch."""
        kept = trace(flat.detach()), Running(*(x.clone() for x in running))
        self._replays = (*self._replays[1 - _REMEMBERED :], kept)

    @eager
    def _as_first_used(self, flat: Tensor, running: Running) -> Running:
        """A checkpoint repeats a pass, maybe after later ones have moved the statistics."""
        traces = trace(flat.detach())
        alike = (pair for pair in reversed(self._replays) if pair[0].device == traces.device)
        return next((used for x, used in alike if torch.equal(x, traces)), running)
