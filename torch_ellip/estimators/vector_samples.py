"""Vectors as samples. A block is real, ``(B, d, K)``, so that every loop runs along the samples."""

import copy
from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from .._arrays import Array
from ..linalg.basics import (
    all_finite,
    congruence,
    from_real_gram,
    hermitian,
    real_embedding,
    real_view,
)
from ..linalg.defects import condition
from ..linalg.factor import invert_lower
from ..linalg.rows import inner_products
from ..solver.failures import Status
from .samples import Frame, Samples, View, joined, total

# Below this condition, whitening a sum is as accurate as summing whitened samples.
_MILD_CONDITION = 1e4


class VectorSamples(Samples):
    event_dims = 1
    _batched = (*Samples._batched, "centre")
    # A known location, subtracted as the samples are read.
    centre: Tensor | None = None

    def _read(self, piece: Array, span: slice) -> Tensor:
        columns = real_view(super()._read(piece, span)).mT
        return columns if self.centre is None else columns - self.centre

    def about(self, centre: Tensor) -> Self:
        other = copy.copy(self)
        other.centre = centre
        if self.resident:
            other._pieces = [self._pieces[0] - centre]
        return other

    def defects(self, trusted: bool) -> Tensor | None:
        if all(map(all_finite, self.blocks())):
            return None
        finite = joined((block.isfinite().all(-2) for block in self.blocks()), self.count)
        return (~finite).to(torch.uint8) * Status.NOT_FINITE

    def centred(self, frame: Frame | None) -> Iterable[Tensor]:
        if frame is None or frame.origin is None or frame.offset is None:
            return self.blocks()
        origin, offset = frame.origin, frame.offset
        return (
            torch.sub(block, origin, out=self.scratch.out("centred", block)).sub_(offset)
            for block in self.blocks()
        )

    def first_moment(self, blocks: Iterable[Tensor], weights: Tensor) -> Tensor:
        pairs = zip(blocks, self.parts(weights.unsqueeze(1)))
        return self.ranks.sum(total(w.bmm(block.mT) for block, w in pairs)).mT

    def centroid(self, weights: Tensor) -> Tensor:
        """The weighted mean. A second pass removes its rounding, so a constant centres to 0."""
        shares = weights / self.ranks.sum(weights.sum(-1, keepdim=True))
        rough = self.first_moment(self.blocks(), shares)
        with torch.no_grad():
            rest = self.first_moment((block - rough for block in self.blocks()), shares)
        return rough + rest

    def second_moment(self, blocks: Iterable[Tensor], weights: Tensor) -> Tensor:
        pairs = zip(blocks, self.parts(weights.unsqueeze(1)))
        gram = total(inner_products(self._times(block, w), block) for block, w in pairs)
        return from_real_gram(self.ranks.sum(gram), self.c == 2)

    def lengths(self, blocks: Iterable[Tensor]) -> Tensor:
        return joined((self._times(block, block).sum(-2) for block in blocks), self.count)

    def _times(self, block: Tensor, other: Tensor) -> Tensor:
        return torch.mul(block, other, out=self.scratch.out("product", block))

    def sum(self, weights: Tensor, frame: Frame | None = None) -> Tensor:
        return self.second_moment(self.centred(frame), weights)

    def squared_norms(self, view: View) -> Tensor:
        return view.traces().square()

    def amplification(self, condition: Tensor) -> Tensor:
        return condition.sqrt()

    def view(self, frame: Frame) -> "VectorView":
        return VectorView(self, frame)


class VectorView:
    def __init__(self, samples: VectorSamples, frame: Frame) -> None:
        self.samples, self.frame = samples, frame
        self.embedding = real_embedding(frame.whitener)
        self._kept: list[Tensor] | None = None
        self._traces: Tensor | None = None
        if samples.resident:
            self._kept = list(self._whitened())
        self.forms = samples.lengths(self._whitened())

    def _whitened(self) -> Iterable[Tensor]:
        out = self.samples.scratch.out
        return self._kept or (
            torch.bmm(self.embedding, block, out=out("whitened", block, contiguous=True))
            for block in self.samples.centred(self.frame)
        )

    def traces(self) -> Tensor:
        if self._traces is None:
            self._traces = self.samples.lengths(self.samples.centred(self.frame))
        return self._traces

    def scatter(self, weights: Tensor) -> Tensor:
        whitener = self.frame.whitener
        if not self._kept and whitener.is_cpu:
            fixed = whitener.detach()
            if condition(invert_lower(fixed), fixed).max() < _MILD_CONDITION:
                return hermitian(congruence(whitener, self.samples.sum(weights, self.frame)))
        return self.samples.second_moment(self._whitened(), weights)

    def pull(self, weights: Tensor) -> Tensor:
        """The whitened, weighted sum of x − μ, ``(B, d, 1)``."""
        if self._kept:
            return self.samples.first_moment(self._kept, weights)
        return self.embedding @ self.samples.first_moment(self.samples.centred(self.frame), weights)


def in_data_units(whitener: Tensor, shift: Tensor) -> Tensor:
    """Undo the whitening of a real column ``(B, d, 1)``."""
    return real_embedding(invert_lower(whitener)) @ shift


def shifted(frame: Frame, shift: Tensor) -> Frame:
    """Move the location by a whitened ``shift``, keeping what the sum rounds away."""
    assert frame.origin is not None and frame.offset is not None
    step = frame.offset + in_data_units(frame.whitener, shift)
    origin = frame.origin + step
    taken = origin - frame.origin
    return Frame(frame.whitener, origin, (frame.origin - (origin - taken)) + (step - taken))
