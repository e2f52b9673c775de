"""The samples of a chunk of problems, read in float64 blocks that stay in cache."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ..._arrays import Array, device_of, double_dtype, free_bytes, load, result_dtype, stored_dtype
from ...families.base import SMALLEST_FORM
from ...linalg.basics import scaled
from ...solver.collective import Ranks

# Reals per block: a few megabytes of cache on a CPU, a gigabyte on a GPU.
_BLOCK = {"cpu": 2**19, "other": 2**27}
# At its peak a fit takes about half this many bytes for each real of a block.
_PEAK_BYTES = 128


def block_size(device: torch.device) -> int:
    if device.type == "cpu":
        return _BLOCK["cpu"]
    # A power of two, so that small changes in the free memory do not change the rounding.
    room = min(_BLOCK["other"], max(free_bytes(device) / _PEAK_BYTES, 1))
    return 2 ** int(math.log2(room))


def total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def joined(parts: Iterable[Tensor], count: int) -> Tensor:
    """Concatenate per-sample values along the last axis, to a length of ``count``."""
    remaining = iter(parts)
    part = next(remaining)
    if part.shape[-1] == count:
        return part
    if part.requires_grad:
        return torch.cat([part, *remaining], -1)
    # Keeping many small results between large temporaries would fragment the heap.
    whole, start = part.new_empty((*part.shape[:-1], count)), part.shape[-1]
    whole[..., :start] = part
    for part in remaining:
        whole[..., start : start + part.shape[-1]] = part
        start += part.shape[-1]
    return whole


class Frame(NamedTuple):
    """A candidate estimate: Σ⁻¹ = whitenerᴴ·whitener and, if it is free, μ = origin + offset.

    The location is two floats ``(B, d, 1)`` so that it can come closer to a sample than the
    spacing of floats: spiky textures and large offsets both need that.
    """

    whitener: Tensor
    origin: Tensor | None = None
    offset: Tensor | None = None
    # What a structure keeps beside the scatter.
    latent: Tensor | None = None


class View(Protocol):
    """The samples as a frame sees them, after any shrinkage.

    Shrinkage replaces each sample S by (1−ρ)·S + ρ·tr(S)/p·I. The problem then stays a
    likelihood, on samples of full rank, and no family needs a case of its own.
    """

    @property
    def forms(self) -> Tensor:
        """q for each sample, ``(B, K)``."""

    def scatter(self, weights: Tensor) -> Tensor:
        """The whitened, weighted sum of the samples over all ranks."""


class Population:
    """B problems of K samples, less their values. ``share`` sums to 1 over all ranks."""

    def __init__(
        self,
        shape: tuple[int, ...],
        c: int,
        share: Tensor | float,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self.size, self.count, self.p, self.c = shape[0], shape[1], shape[-1], c
        self.share, self.device, self.ranks = share, device, ranks

    def parts(self, values: Tensor) -> Iterable[Tensor]:
        return (values,)

    def shares(self) -> Tensor:
        if isinstance(self.share, Tensor):
            return self.share
        share = torch.full((1, 1), self.share, dtype=torch.float64, device=self.device)
        return share.expand(self.size, self.count)

    def mean(self, values: Tensor, function: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The weighted mean ``(..., B, 1)`` of values ``(..., B, K)``, or of a function of them."""
        parts = self.parts(values) if function is None else map(function, self.parts(values))
        if isinstance(self.share, Tensor):
            pairs = zip(parts, self.parts(self.share))
            return self.ranks.sum(total((x * share).sum(-1, keepdim=True) for x, share in pairs))
        return self.ranks.sum(total(x.sum(-1, keepdim=True) for x in parts) * self.share)

    def mean_log(self, q: Tensor) -> Tensor:
        """The mean of log q, in which a sample at the location counts as 0."""
        return self.mean(q, lambda part: part.masked_fill(part <= SMALLEST_FORM, 1).log())

    def without(self, flags: Tensor) -> Self:
        other, share = copy.copy(self), self.shares().masked_fill(flags, 0)
        remaining = self.ranks.sum(share.sum(-1, keepdim=True))
        other.share = share / remaining.masked_fill(remaining == 0, 1)
        return other

    def least(self, values: Tensor) -> Tensor:
        """The minimum ``(B, 1)`` over the samples of positive weight."""
        if isinstance(self.share, Tensor):
            values = values.masked_fill(self.share == 0, torch.inf)
        if not self.count:
            return self.ranks.min(values.new_full((self.size, 1), torch.inf))
        return self.ranks.min(values.amin(-1, keepdim=True))


class Samples(Population):
    """A population with its values.

    A problem too large for one block stays where it is, and is read again at each pass.
    """

    event_dims: int
    block_factor = 1
    has_location = False
    has_kernel = True
    # Samples with gaps are held whole, and have no closed form and no descent.
    is_complete = True
    # A known location, subtracted as the samples are read.
    centre: Tensor | None = None
    # Attributes with one row per problem.
    _batched: tuple[str, ...] = ("share", "hidden", "centre", "units")

    def __init__(
        self,
        values: Array,
        share: Tensor | float,
        hidden: Tensor | None,
        device: torch.device,
        ranks: Ranks,
        on_block: Callable[[int], object] | None = None,
        units: Tensor | None = None,
    ) -> None:
        self.hidden, self.on_block, self.units = hidden, on_block, units
        self.stored_dtype = stored_dtype(values)
        self.result_dtype = result_dtype(values)
        self.dtype = double_dtype(self.stored_dtype)
        super().__init__(values.shape, 1 + self.dtype.is_complex, share, device, ranks)
        length = max(1, self.capacity(device) // self.footprint(self.c, self.p))
        # Several problems come together only if they fit.
        length = length if self.is_complete and self.size == 1 else max(self.count, 1)
        # Whole multiples of the threads let a block be shared among them.
        length -= length % 16 if self.count > length > 16 else 0
        self.spans = [slice(k, k + length) for k in range(0, max(self.count, 1), length)]
        self.resident = len(self.spans) == 1
        self._pieces: Any
        if self.resident:
            self._pieces = [self._read(values, self.spans[0]).contiguous()]
        elif isinstance(values, Tensor):
            self._pieces = values.split(length, 1)
        else:
            self._pieces = [values[:, span] for span in self.spans]
        if (
            not self.resident
            and device_of(values) != device
            and 2 * values.nbytes < free_bytes(device)
        ):
            self._pieces = [load(x, self.stored_dtype, device) for x in self._pieces]

    @classmethod
    def capacity(cls, device: torch.device) -> int:
        """The reals in one block."""
        return block_size(device) * (cls.block_factor if device.type == "cpu" else 1)

    @classmethod
    def footprint(cls, c: int, p: int) -> int:
        """The reals that one sample takes in a block, with the work arrays of its weights."""
        return c * p**cls.event_dims + 4 * (cls.block_factor - 1)

    def _read(self, piece: Array, span: slice) -> Tensor:
        block = load(piece, self.dtype, self.device)
        if self.on_block is not None:
            self.on_block(1)
        if self.hidden is not None:
            block = block.masked_fill(self.hidden[:, span, *(None,) * self.event_dims], 0)
        return block if self.units is None else self.standardized(block, self.units)

    @classmethod
    def standardized(cls, values: Tensor, units: Tensor) -> Tensor:
        """Samples ``(B, K, ...)`` over their channels' units ``(B, p)``."""
        inverse = units.reciprocal().unsqueeze(1)
        factor = inverse if cls.event_dims == 1 else inverse[..., None] * inverse[:, None]
        return scaled(values, factor) if factor.requires_grad else values * factor

    def blocks(self) -> Iterable[Tensor]:
        return self._pieces if self.resident else map(self._read, self._pieces, self.spans)

    def parts(self, values: Tensor) -> Iterable[Tensor]:
        """Per-sample values, cut as the blocks are."""
        return (values,) if self.resident else values.split(self.spans[0].stop, -1)

    def weighted_blocks(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.blocks(), self.parts(weights.unsqueeze(1)))

    def select(self, index: Tensor) -> Self:
        if len(index) == self.size:
            return self
        other = copy.copy(self)
        other.size = len(index)
        other._pieces = [self._pieces[0].index_select(0, index)]
        for name in self._batched:
            if isinstance(value := vars(self).get(name), Tensor):
                vars(other)[name] = value.index_select(0, index)
        return other

    @staticmethod
    def check_shape(shape: tuple[int, ...], name: str) -> None:
        raise NotImplementedError

    def defects(self, trusted: bool) -> Tensor | None:
        """A ``Status`` for each sample, or None if all are sound. ``trusted`` checks less."""
        raise NotImplementedError

    def placed(self, centre: Tensor | None, at_mean: bool, directional: bool) -> Self:
        """The samples about a known location or their mean. ``directional`` drops those on it."""
        return self

    def moments(self, free_location: bool, trimmed: bool) -> tuple[Tensor | None, Tensor]:
        """A first location, if it is free, and scatter. ``trimmed`` divides samples by size."""
        raise NotImplementedError

    def too_few(self, needed: int) -> tuple[Tensor, Tensor] | None:
        """Where there are fewer vectors than ``needed``, and the counts; or None for nowhere."""
        return None

    def log_determinants(self) -> Tensor:
        """NaN for a sample that is not positive definite, and 0 for one that is hidden."""
        raise NotImplementedError

    def view(self, frame: Frame, shrinkage: Tensor | None = None) -> View:
        raise NotImplementedError

    def weighed_view(
        self, frame: Frame, shrinkage: Tensor | None, weight: Callable[[Tensor], Tensor]
    ) -> View:
        """The ``view`` under a family with this ``weight``, on which gaps depend."""
        return self.view(frame, shrinkage)

    def middle(self, weights: Tensor) -> Tensor | None:
        """The weighted mean as a frame's origin, for samples that have a location."""
        return None

    def powers(self, origin: Tensor | None) -> Iterable[Tensor]:
        """Blocks ``(B, p, K)`` of each channel's power about ``origin``; 0 where it is unknown."""
        raise NotImplementedError

    def presence(self) -> Tensor:
        """Which entries of the ``powers`` are known."""
        return torch.ones((1, 1, 1), dtype=torch.bool, device=self.device)

    def location(self, frame: Frame) -> Tensor | None:
        """The location ``(B, p)``, for samples that have one."""
        return None

    def sum(self, weights: Tensor, frame: Frame | None = None) -> Tensor:
        """The weighted sum of the samples, about the frame's location but not whitened."""
        raise NotImplementedError

    def squared_norms(self, frame: Frame) -> Tensor:
        """‖S‖² for each sample, about the frame's location."""
        raise NotImplementedError

    def amplification(self, condition: Tensor) -> Tensor:
        """How much a scatter of this condition amplifies rounding in a whitened sum."""
        return condition


def inverse_or_zero(sizes: Tensor) -> Tensor:
    nothing = sizes <= 0
    return sizes.masked_fill(nothing, 1).reciprocal().masked_fill(nothing, 0)
