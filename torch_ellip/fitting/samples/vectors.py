"""Vectors as samples. A block is real, ``(B, d, K)``, so that every loop runs along the samples."""

import copy
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..._arrays import Array
from ...errors import InputError
from ...linalg.basics import (
    all_finite,
    can_branch,
    congruence,
    field_view,
    from_real_gram,
    hermitian,
    real_embedding,
    real_entries,
    real_view,
)
from ...linalg.defects import condition
from ...linalg.factor import invert_lower
from ...linalg.rows import inner_products
from ..failures import Status
from .base import Frame, Samples, View, inverse_or_zero, joined, total
from .outers import LARGEST_OUTER, outer_products, outer_view

# Below this condition, whitening a sum is as accurate as summing whitened samples.
_MILD_CONDITION = 1e4
_MAX_TRIMMING_STEPS = 100


class Filled(NamedTuple):
    """Samples with their gaps filled, the mean scatter that this hides, and each one's gaps."""

    samples: "VectorSamples"
    unseen: Tensor
    missing: Tensor


class VectorSamples(Samples):
    event_dims = 1
    has_location = True
    outers: Tensor | None = None
    _batched = (*Samples._batched, "outers")

    @staticmethod
    def check_shape(shape: tuple[int, ...], name: str) -> None:
        if len(shape) < 2 or not shape[-1]:
            raise InputError(
                f"{name} must have shape (..., n, p), one sample per row; got {shape}. "
                f"For one channel, pass {name}[:, None], or {name}.to_frame() for a Series."
            )

    def _read(self, piece: Array, span: slice) -> Tensor:
        columns = real_view(super()._read(piece, span)).mT
        return columns if self.centre is None else columns - self.centre

    def defects(self, trusted: bool) -> Tensor | None:
        if all(map(all_finite, self.blocks())):
            return None
        finite = joined((block.isfinite().all(-2) for block in self.blocks()), self.count)
        return (~finite).to(torch.uint8) * Status.NOT_FINITE

    def placed(self, centre: Tensor | None, at_mean: bool, directional: bool) -> Self:
        other = copy.copy(self)
        other.centre = self.centroid(self.shares()) if at_mean else centre
        if self.resident and other.centre is not None:
            other._pieces = [self._pieces[0] - other.centre]
        if directional and self.ranks.max((flags := other._at_centre(at_mean)).any().long()):
            other = other.without(flags)
        # Products square the condition, which double precision can afford for single's data.
        is_single = self.result_dtype != self.dtype and self.is_complete and self.resident
        if is_single and self.p <= LARGEST_OUTER and not can_branch(block := other._pieces[0]):
            other.outers = outer_products(field_view(block.mT, self.c == 2))
        return other

    @torch.no_grad()
    def _at_centre(self, at_mean: bool) -> Tensor:
        """The samples that equal the location, up to the rounding of a computed mean."""
        if not at_mean or self.centre is None:
            return self.lengths(self.blocks()) == 0
        sizes = self.ranks.sum(self.first_moment(map(abs, self.blocks()), self.shares()))
        blur = 4 * torch.finfo(torch.float64).eps * (sizes + self.centre.abs())
        return joined(((x.abs() <= blur).all(-2) for x in self.blocks()), self.count)

    def too_few(self, needed: int) -> tuple[Tensor, Tensor] | None:
        if not isinstance(self.share, Tensor) and round(1 / self.share) >= needed:
            return None
        counts = self.ranks.sum((self.shares() > 0).sum(-1))
        return counts < needed, counts

    def moments(self, free_location: bool, trimmed: bool) -> tuple[Tensor | None, Tensor]:
        weights = self.shares()
        origin = self.centroid(weights) if free_location else None
        last: Tensor | float = 0.0
        for count in range(_MAX_TRIMMING_STEPS if free_location and trimmed else 0):
            nearness = inverse_or_zero(self.lengths(self.centred(origin)).sqrt())
            origin = self.centroid(weights * nearness)
            # Each of Weiszfeld's steps takes back only a factor n of an outlier's pull.
            if not ((level := self.mean_log(nearness)) > last + 0.1).any() and count:
                break
            last = level
        if trimmed:
            weights = weights * inverse_or_zero(self.lengths(self.centred(origin)))
        return origin, self.ranks.sum(self.second_moment(self.centred(origin), weights))

    def centred(self, origin: Tensor | None, offset: Tensor | None = None) -> Iterable[Tensor]:
        if origin is None:
            return self.blocks()
        moved = (x - origin for x in self.blocks())
        return moved if offset is None else (x.sub_(offset) for x in moved)

    def first_moment(self, blocks: Iterable[Tensor], weights: Tensor) -> Tensor:
        """Of this rank's samples alone, as is ``second_moment``."""
        return total(w.bmm(x.mT) for x, w in zip(blocks, self.parts(weights.unsqueeze(1)))).mT

    def second_moment(self, blocks: Iterable[Tensor], weights: Tensor) -> Tensor:
        pairs = zip(blocks, self.parts(weights.unsqueeze(1)))
        gram = total(inner_products(block * w, block) for block, w in pairs)
        return from_real_gram(gram, self.c == 2)

    def centroid(self, weights: Tensor) -> Tensor:
        """The weighted mean. A second pass removes its rounding, so a constant centres to 0."""
        shares = weights / self.ranks.sum(weights.sum(-1, keepdim=True))
        rough = self.ranks.sum(self.first_moment(self.blocks(), shares))
        with torch.no_grad():
            rest = self.ranks.sum(self.first_moment(self.centred(rough), shares))
        return rough + rest

    def middle(self, weights: Tensor) -> Tensor:
        return self.centroid(weights)

    def powers(self, origin: Tensor | None) -> Iterable[Tensor]:
        squares = (x.square() for x in self.centred(origin))
        return (x.unflatten(1, (self.p, self.c)).sum(2) * self.presence() for x in squares)

    def filled(self, frame: Frame) -> Filled:
        return Filled(self, torch.zeros_like(frame.whitener), frame.whitener.real.new_zeros(()))

    def lengths(self, blocks: Iterable[Tensor]) -> Tensor:
        return joined(((block * block).sum(-2) for block in blocks), self.count)

    def location(self, frame: Frame) -> Tensor:
        origin, offset = frame.origin, frame.offset
        centre = self.centre if origin is None else origin if offset is None else origin + offset
        if centre is None:
            return frame.whitener.new_zeros(frame.whitener.shape[:-1])
        return field_view(centre.squeeze(-1), self.c == 2)

    def sum(self, weights: Tensor, frame: Frame | None = None) -> Tensor:
        blocks = self.blocks() if frame is None else self.centred(frame.origin, frame.offset)
        return self.ranks.sum(self.second_moment(blocks, weights))

    def squared_norms(self, frame: Frame) -> Tensor:
        return self.lengths(self.centred(frame.origin, frame.offset)).square()

    def amplification(self, condition: Tensor) -> Tensor:
        return condition.sqrt()

    def view(self, frame: Frame, shrinkage: Tensor | None = None) -> View:
        if self.outers is not None:
            return outer_view(self.outers, self.ranks, frame.whitener, shrinkage)
        return VectorView(self, frame, shrinkage)


class VectorView:
    """Each rank whitens its own sums in the way that suits its shard, and only then adds them."""

    def __init__(self, samples: VectorSamples, frame: Frame, shrinkage: Tensor | None) -> None:
        self.samples, self.frame, self.shrinkage = samples, frame, shrinkage
        self.embedding = real_embedding(frame.whitener)
        self._kept: list[Tensor] = []
        self._kept = list(self._whitened()) if samples.resident else []
        self._traces = None if shrinkage is None else samples.lengths(self._centred())
        self.forms = self._form(samples.lengths(self._whitened()), self._traces)

    def _centred(self) -> Iterable[Tensor]:
        return self.samples.centred(self.frame.origin, self.frame.offset)

    def _whitened(self) -> Iterable[Tensor]:
        return self._kept or map(self.embedding.bmm, self._centred())

    def _form(self, whitened: Tensor, plain: Tensor | None) -> Tensor:
        """q, from a squared length in the frame and one in the data's units."""
        if self.shrinkage is not None and plain is not None:
            precision = real_entries(self.frame.whitener).square().sum(-1, keepdim=True)
            whitened = torch.lerp(whitened, plain * (precision / self.samples.p), self.shrinkage)
        return whitened * 2 if self.samples.c == 2 else whitened

    def form_of(self, shift: Tensor) -> Tensor:
        """The q of a sample at this whitened position, ``(B, d, 1)``."""
        plain = None
        if self.shrinkage is not None:
            plain = in_data_units(self.frame.whitener, shift).square().sum(-2)
        return self._form(shift.square().sum(-2), plain)

    def scatter(self, weights: Tensor) -> Tensor:
        samples, whitener = self.samples, self.frame.whitener
        if not self._kept and whitener.is_cpu and _is_mild(whitener.detach()):
            own = hermitian(congruence(whitener, samples.second_moment(self._centred(), weights)))
        else:
            own = samples.second_moment(self._whitened(), weights)
        if self.shrinkage is not None and self._traces is not None:
            power = (weights * self._traces).sum(-1)[:, None, None] / samples.p
            amount = self.shrinkage.view(-1, 1, 1)
            own = own * (1 - amount) + amount * power * (whitener @ whitener.mH)
        return samples.ranks.sum(own)

    def pull(self, weights: Tensor) -> Tensor:
        """The whitened, weighted sum of x − μ over all ranks, ``(B, d, 1)``."""
        own = self.samples.first_moment(self._kept or self._centred(), weights)
        return self.samples.ranks.sum(own if self._kept else self.embedding @ own)


def _is_mild(whitener: Tensor) -> bool:
    return bool(condition(invert_lower(whitener), whitener).max() < _MILD_CONDITION)


def in_data_units(whitener: Tensor, shift: Tensor) -> Tensor:
    """Undo the whitening of a real column ``(B, d, 1)``."""
    return real_embedding(invert_lower(whitener)) @ shift


def shifted(frame: Frame, shift: Tensor) -> Frame:
    """Move the location by a whitened ``shift``, keeping what the sum rounds away."""
    assert frame.origin is not None and frame.offset is not None
    step = frame.offset + in_data_units(frame.whitener, shift)
    origin = frame.origin + step
    taken = origin - frame.origin
    return frame._replace(origin=origin, offset=(frame.origin - (origin - taken)) + (step - taken))
