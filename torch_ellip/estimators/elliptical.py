"""M-estimators of location and scatter."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import double_dtype
from ..errors import InputError, require_choice
from ..families import DensityGenerator, Family, Gaussian, Tyler
from ..families.base import Parameter
from .arguments import as_location, check_family
from .driver import Column, Job
from .pipeline import Guess, Outputs, estimate
from .problem import Problem, Settings
from .results import EllipticalFit
from .samples import joined
from .vector_samples import VectorSamples


class EllipticalJob(Job):
    name = "X"
    kind = VectorSamples

    def __init__(self, family: Family, location: Any, settings: Settings) -> None:
        super().__init__(settings)
        self.family, self.location = family, location

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) < 2 or not shape[-1]:
            raise InputError(
                f"X must have shape (..., n, p), one sample per row; got {shape}. "
                "For one channel, pass X[:, None]."
            )

    def check_family(self) -> None:
        check_family(self.family, self.settings)
        if isinstance(self.family, DensityGenerator):
            self.family.coordinates()

    def add_columns(self) -> None:
        self.check_family()
        one = torch.ones((), dtype=torch.float64, device=self.home)
        self.columns["n"] = Column(one)
        self.working_family = self.family.for_field(self.c, one * (self.c * self.p))
        self.at_mean = isinstance(self.location, str) and self.location == "mean"
        if isinstance(self.location, str):
            require_choice("location, if not an array,", self.location, ("joint", "mean"))
            self.free_location = not self.at_mean
        elif not (isinstance(self.location, int | float) and self.location == 0):
            known = as_location(
                self.location, "location", self.p, double_dtype(self.dtype), self.home
            )
            self.columns["location"] = Column(known, 2)

    def event_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"location": (self.p,), "scatter": (self.p, self.p), "weights": (self.count,)}

    def prepare(self, problem: Problem, rows: dict[str, Tensor]) -> Problem:
        samples = problem.samples
        assert isinstance(samples, VectorSamples)
        centre = rows.pop("location", None)
        if self.at_mean:
            centre = samples.centroid(samples.shares())
        if centre is not None:
            samples = samples.about(centre)
        if isinstance(self.family, Tyler) and not self.free_location:
            samples = _without_directionless(samples, self.at_mean)
        family = self.working_family.replace(**problem.family.parameters())
        return problem._replace(samples=samples, family=family)

    def estimate(self, problem: Problem, guess: Guess, rows: dict[str, Tensor]) -> Outputs:
        return estimate(problem, guess, self.settings, self.tracked)

    def fit(self, X: Any, sample_weight: Any, shrinkage: Any, init: Any = None) -> EllipticalFit:
        return EllipticalFit(**self.run(X, sample_weight, shrinkage, init))


def _without_directionless(samples: VectorSamples, at_mean: bool) -> VectorSamples:
    """Leave out the samples that equal the location, up to the rounding of a computed mean."""
    with torch.no_grad():
        lengths = samples.lengths(samples.blocks())
        flags = lengths == 0
        if at_mean and samples.centre is not None:
            sizes = samples.first_moment(
                (block.abs() for block in samples.blocks()), samples.shares()
            )
            blur = 4 * torch.finfo(torch.float64).eps * (sizes + samples.centre.abs())
            flags = joined(((x.abs() <= blur).all(-2) for x in samples.blocks()), samples.count)
    return samples.without(flags) if samples.ranks.max(flags.any().long()) else samples


def fit_elliptical(
    X: Any,
    family: Family = Gaussian(),
    location: Any = "joint",
    *,
    sample_weight: Any = None,
    shrinkage: Parameter | str = 0.0,
    init: Any = None,
    method: str = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    keep_history: bool = False,
    progress: bool = False,
    device: Any = None,
    process_group: Any = None,
) -> EllipticalFit:
    """Maronna's M-estimator: μ = Σᵢ u₁(tᵢ)·xᵢ / Σᵢ u₁(tᵢ), Σ = mean u₂(tᵢ)·(xᵢ−μ)(xᵢ−μ)ᴴ.

    Args:
        X: ``(..., n, p)``, one sample per row.
        family: a density generator, for its maximum likelihood estimate; or ``Tyler()``,
            ``Huber()`` or ``Maronna(u1, u2)``, which take only ``method="auto"``.
        location: "joint" to estimate it, "mean" for the sample mean, or its known value: a number
            or ``(..., p)``.
        init: a starting scatter, a (location, scatter) pair, or an earlier fit.

    The other arguments and the errors are those of ``fit_wishart``.
    """
    settings = Settings(
        method, tol, max_iter, on_failure, keep_history, progress, device, process_group
    )
    return EllipticalJob(family, location, settings).fit(X, sample_weight, shrinkage, init)
