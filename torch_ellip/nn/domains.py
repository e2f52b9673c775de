"""The statistics that batch normalization keeps for each domain."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..estimators.groups import Groups
from ..fitting.engine import eager
from ..solver.collective import Ranks
from .running import Running

_KEYS = tuple(f"domain_{name}" for name in ("labels", *Running._fields))


def _flattened(domains: Any, batch: torch.Size) -> Tensor:
    try:
        given = (
            domains.cpu() if isinstance(domains, Tensor) else torch.from_numpy(np.array(domains))
        )
    except (TypeError, ValueError, RuntimeError):
        given = None
    if given is None or (given.numel() and (given.is_floating_point() or given.is_complex())):
        raise InputError(
            "domains must be integers. Number the recordings or subjects, with the same number in "
            "every call."
        )
    if given.shape != batch[: given.ndim]:
        raise InputError(
            f"domains must be one integer, or one for each matrix, {tuple(batch)}; got shape "
            f"{tuple(given.shape)}."
        )
    own = given.long().reshape(given.shape + (1,) * (len(batch) - given.ndim))
    return own.expand(batch).flatten()


@eager
def grouped(x: Tensor, domains: Any, ranks: Ranks) -> tuple[Tensor, slice, Any, Groups]:
    """The matrices of all the ranks, where this one's lie, their domains, and those as groups."""
    flat = x.reshape(-1, *x.shape[-2:])
    if domains is None:
        (flat,), own = ranks.joined(flat)
        return flat, own, None, Groups()
    numbers = _flattened(domains, x.shape[:-2])
    (flat, numbers), own = ranks.joined(flat, numbers if ranks.size == 1 else numbers.to(x.device))
    labels, codes = numbers.cpu().unique(return_inverse=True)
    return flat, own, labels.tolist(), Groups(codes.to(x.device), len(labels))


class DomainTable(NamedTuple):
    """A row of statistics for each label.

    They are not buffers, since ``DistributedDataParallel`` needs those to be alike on all ranks,
    which may each have met other domains.
    """

    labels: tuple[int, ...]
    running: Running

    def _rows(self, labels: list[int]) -> Tensor:
        places = {label: row for row, label in enumerate(self.labels)}
        return self.running.batches.new_tensor([places[label] for label in labels])

    def including(self, labels: list[int], fresh: Callable[[int], Running]) -> "DomainTable":
        if not (new := sorted(set(labels) - set(self.labels))):
            return self
        joined = (torch.cat(pair) for pair in zip(self.running, fresh(len(new))))
        return DomainTable((*self.labels, *new), Running(*joined))

    def read(self, labels: list[int]) -> Running:
        if unknown := set(labels) - set(self.labels):
            raise InputError(
                f"Domain {min(unknown)} has no statistics. Call adapt(x, domains) first, with "
                "some of its matrices; they need no labels."
            )
        rows = self._rows(labels)
        return Running(*(x.index_select(0, rows) for x in self.running))

    def written(self, labels: list[int], running: Running) -> Self:
        rows, pairs = self._rows(labels), zip(self.running, running)
        changed = (old.index_copy(0, rows, new.to(old.dtype)) for old, new in pairs)
        return self._replace(running=Running(*changed))

    def like(self, other: Running) -> Self:
        """With the device and the types of ``other``."""
        return self._replace(running=Running(*(x.to(y) for x, y in zip(self.running, other))))

    def state(self, prefix: str) -> dict[str, Tensor]:
        values = self.running.batches.new_tensor(self.labels), *self.running
        return {prefix + key: value for key, value in zip(_KEYS, values)}

    @classmethod
    def taken_from(cls, state: dict[str, Tensor], prefix: str) -> Self | None:
        if not all(prefix + key in state for key in _KEYS):
            return None
        labels, *values = (state.pop(prefix + key).detach().clone() for key in _KEYS)
        return cls(tuple(labels.tolist()), Running(*values))
