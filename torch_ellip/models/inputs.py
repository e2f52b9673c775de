"""Sample covariances as a model takes them: checked, and without those that hold no data.

A matrix holds no data if it is all zero, all NaN, or only the rounding that a flat trial leaves.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_array, as_tensor, as_weights, device_of, require_square
from ..errors import InputError
from ..fitting.failures import failure, sample_verdict
from ..fitting.samples import MatrixSamples
from ..linalg.basics import diagonal
from ..solver.collective import Ranks

# A trial is flat if every channel is below this multiple of its usual variance.
_FLAT = 1e-20


class Inputs(NamedTuple):
    """The matrices that hold data, in double precision, and where they were. None is everywhere."""

    covariances: Tensor
    present: Tensor | None
    # The type whose rounding the values carry.
    dtype: torch.dtype

    def without(self, blank: Tensor) -> "Inputs":
        if not blank.any():
            return self
        present = (
            ~blank if self.present is None else self.present.index_put((self.present,), ~blank)
        )
        return Inputs(self.covariances[~blank], present, self.dtype)

    def without_flat(self, usual: Tensor) -> "Inputs":
        """``usual`` holds the channels' variances."""
        return self.without((diagonal(self.covariances) <= _FLAT * usual).all(-1))

    def rows(self) -> Tensor:
        if self.present is None:
            return torch.arange(len(self.covariances), device=self.covariances.device)
        return self.present.nonzero()[:, 0]

    def restored(self, results: Tensor, fill: float) -> Tensor:
        """A result for each row of the input, from those of the matrices that hold data."""
        if self.present is None:
            return results
        whole = results.new_full((len(self.present), *results.shape[1:]), fill)
        return whole.index_put((self.present,), results)


def checked_covariances(X: Any, hidden: Tensor | None = None, p: int | None = None) -> Inputs:
    """Of ``(N, p, p)``. What is ``hidden`` is not looked at, and counts as no data."""
    array = as_array(X, "X")
    require_square(tuple(array.shape), "X")
    if array.ndim != 3 or array.shape[-1] != (p or array.shape[-1]):
        size = p or "p"
        raise InputError(f"X must have shape (N, {size}, {size}); got {tuple(array.shape)}.")
    masked = None if hidden is None else hidden[None]
    samples = MatrixSamples(array[None], 1.0, masked, device_of(array), Ranks())
    with torch.no_grad():
        faults = samples.defects(trusted=False)
    blocks, blank = list(samples.blocks()), hidden
    covariances = (blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1))[0]
    if faults is not None:
        entries = covariances.flatten(1)
        blank = ~entries.any(-1) | entries.isnan().all(-1)
        if packed := int(sample_verdict(faults * ~blank, samples.ranks)):
            raise failure(packed, "X", (), samples.p, samples.ranks, {"zeros"})
    found = Inputs(covariances, None, samples.result_dtype)
    return found if blank is None else found.without(blank)


def with_data(X: Any, sample_weight: Any, p: int | None = None) -> tuple[Inputs, Tensor]:
    """The matrices of a training set that hold data and have a positive weight, and the weights."""
    array, weights = as_array(X, "X"), None
    if sample_weight is not None and array.ndim:
        given = as_tensor(sample_weight, "sample_weight").to(device_of(array))
        weights = as_weights(given, "sample_weight", len(array), device_of(array))
        if weights.ndim != 1:
            raise InputError(
                f"sample_weight must have shape ({len(array)},); got {tuple(weights.shape)}."
            )
    found = checked_covariances(
        array, None if weights is None or weights.all() else weights == 0, p
    )
    if len(found.covariances) > 1:
        found = found.without_flat(diagonal(found.covariances).median(0).values)
    rows = found.rows()
    return found, torch.ones_like(rows, dtype=torch.float64) if weights is None else weights[rows]


def on_channels(covariances: Tensor, channels: Tensor) -> Tensor:
    if len(channels) == covariances.shape[-1]:
        return covariances
    return covariances[:, channels[:, None], channels]


def in_field_of(covariances: Tensor, like: Tensor) -> Tensor:
    if covariances.is_complex() and not like.is_complex():
        raise InputError("X is complex, but the model was fitted to real data. Fit it again.")
    return covariances.to(like.dtype)


def model_inputs(X: Any, p: int, channels: Tensor, center: Tensor) -> Inputs:
    """For a fitted model, which works on ``channels`` and has met matrices near ``center``."""
    array = as_array(X, "X")
    if device_of(array) != center.device:
        array = as_tensor(array, "X").to(center.device)
    found = checked_covariances(array, p=p)
    reduced = on_channels(in_field_of(found.covariances, center), channels)
    return found._replace(covariances=reduced).without_flat(diagonal(center))
