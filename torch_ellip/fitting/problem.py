"""A chunk of estimation problems, loaded for the torch code."""

from typing import NamedTuple, Self, cast

from torch import Tensor

from ..families import DensityGenerator, Family
from ..solver.loop import take
from .samples import Frame, Samples, View
from .structures import Dense, Structure


class Problem(NamedTuple):
    """Per-problem values have shape ``(B, 1)``, and shared ones shape ``()``."""

    samples: Samples
    family: Family
    n: Tensor | None
    shrinkage: Tensor | None = None
    free_location: bool = False
    structure: Structure = Dense()
    # The weighted mean of log det S, if n is to be estimated.
    mean_logdet: Tensor | None = None
    rank: Tensor | None = None

    @property
    def d(self) -> Tensor:
        assert self.n is not None
        return self.n * (self.samples.c * self.samples.p)

    @property
    def density(self) -> DensityGenerator:
        """The family, where the arguments' checks have shown that it has a density."""
        return cast(DensityGenerator, self.family)

    @property
    def has_unknowns(self) -> bool:
        return self.n is None or bool(self.family.unknowns())

    def view(self, frame: Frame) -> View:
        return self.samples.weighed_view(
            frame, self.shrinkage, lambda q: self.family.weight(q, self.d)
        )

    def select(self, index: Tensor) -> Self:
        family = self.family.map(lambda parameter: take(parameter, index))
        return take(self, index)._replace(samples=self.samples.select(index), family=family)


class Estimate(NamedTuple):
    frame: Frame
    forms: Tensor
    # Where a median location is one of the samples.
    pinned: Tensor | None = None
    # Where an unsolved problem was seen to collapse.
    degenerate: Tensor | bool = False
    # Those of ``unknowns``, and the variance that they leave in the log of the scale.
    coordinates: Tensor | None = None
    scale_variance: Tensor | None = None
