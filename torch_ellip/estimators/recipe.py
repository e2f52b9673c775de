"""How vectors were fitted, so that a detector can fit others alike."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, as_companion, double_dtype, load, split_batch, stored_dtype
from ..errors import InputError
from ..families import Family
from ..fitting.batch import Batch
from ..fitting.structures import Structure


def about_known(samples: Tensor, location: Any, shape: torch.Size, index: Tensor) -> Tensor:
    """The samples ``(B, n, p)`` of the problems at ``index``, less a location that is known."""
    if isinstance(location, str):
        return samples
    p, location = samples.shape[-1], as_companion(location, "", samples.dtype, samples.device)
    return samples - location.detach().expand(*shape, p).reshape(-1, 1, p)[index]


class Fitted(NamedTuple):
    """The caller's own array, and a copy of its last samples, which would show a change."""

    data: Array
    last: Array
    shape: torch.Size
    weights: Tensor | None
    location: Any

    @classmethod
    def of(cls, batch: Batch) -> Self:
        data, weights = batch.data, batch.rows.sample_weight
        data = data.detach() if isinstance(data, Tensor) else data
        last = data[..., -1:, :]
        last = last.clone() if isinstance(last, Tensor) else np.array(last)
        weights = None if weights is None else weights.detach()
        return cls(data, last, batch.shape, weights, batch.request.location)

    def at(self, index: Tensor) -> tuple[Tensor, Tensor | None]:
        dtype = double_dtype(stored_dtype(self.data))
        samples, last = (
            load(next(split_batch(x, self.shape, 2, len(index), index)), dtype, index.device)
            for x in self[:2]
        )
        if not torch.allclose(samples[:, -1:], last, 0, 0, equal_nan=True):
            raise InputError("The fitted samples have since been changed in place. Fit a copy.")
        weights = None if self.weights is None else self.weights[index]
        return about_known(samples, self.location, self.shape, index), weights


def _is_uneven(batch: Batch) -> bool:
    weights = batch.rows.sample_weight
    if weights is None or not weights.numel() or batch.ranks.size > 1:
        return False
    return bool(((weights > 0) & (weights < weights.amax(-1, keepdim=True))).any())


class Recipe(NamedTuple):
    family: Family
    # "joint", "mean" or "known".
    location: str
    # The rule that chose it, if one did.
    shrinkage: str | None
    structure: Structure
    # From problems' numbers to their samples and weights. None if the count says enough.
    samples: Callable[[Tensor], tuple[Tensor, Tensor | None]] | None
    is_compound: bool = False
    # Why no simulation would be like it.
    objection: str = ""

    @classmethod
    def of(cls, batch: Batch) -> Self:
        request, samples, objection = batch.request, None, ""
        rule = request.shrinkage if isinstance(request.shrinkage, str) else None
        if not request.kind.is_complete:
            objection = "it had gaps. Fit complete samples."
        elif (
            batch.rows.shrinkage is not None or not request.structure.is_dense or _is_uneven(batch)
        ):
            samples = Fitted.of(batch).at
            if batch.ranks.size > 1:
                objection = "its samples lie on several ranks. Fit them on one."
        return cls(
            request.family, batch.location, rule, request.structure, samples, False, objection
        )
