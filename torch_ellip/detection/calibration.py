"""P-values: by formula where one holds, and else by fitting simulated clutter as the user did."""

import functools
import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .._arrays import double_dtype
from ..errors import ConvergenceError
from ..estimators.compound import compound_fit
from ..estimators.elliptical import elliptical_fit
from ..estimators.recipe import Recipe
from ..estimators.results import EllipticalFit
from ..families import DensityGenerator, Family, StudentT
from ..families.law import standard_gamma
from ..fitting.batch import Request
from ..fitting.samples import VectorSamples
from ..fitting.settings import Settings
from ..linalg.basics import add_identity, field_size, identity_like, shrink, trace
from ..linalg.eigen import eigvalsh
from ..linalg.factor import cholesky, whitener
from .statistics import Detector, Sample

# With this many samples a channel, an M-estimate acts as a sample covariance of a few less.
_MANY = 20
# More samples a channel than this barely change a law, so they are not simulated.
_MOST = 50
# The numbers that a simulation holds at once.
_REALS = 2**22
_CELLS_TO_A_FIT, _FOLDS = 256, 16
# A null law that all the problems share is worth this many times the draws.
_SHARED_DRAWS = 48
_LOG_ODDS = np.linspace(-20, 40, 3001)
_TOLERANCE = 1e-3
# Draws are made here, so that every device gives the same p-values.
_CPU = torch.device("cpu")


class Clutter(NamedTuple):
    """Fits in a row each: their scatters, and what a simulation needs to repeat them."""

    scatter: Tensor
    samples: Tensor
    shrinkage: Tensor
    # The variance of the log textures that the samples showed.
    texture: Tensor
    # Each fit's place in its batch.
    number: Tensor
    family: Family
    recipe: Recipe

    def on(self, rows: Tensor) -> Self:
        family = self.family.map(lambda x: x[rows] if isinstance(x, Tensor) else x)
        return self._replace(family=family, **{k: getattr(self, k)[rows] for k in self._fields[:5]})

    @property
    def is_equivariant(self) -> bool:
        """Whether the detectors' laws are the same for every true scatter."""
        return self.recipe.structure.is_dense and not self.shrinkage.any()

    def law(self) -> DensityGenerator | None:
        """The fit's own, or else Student's for the textures seen. None is Gaussian."""
        if isinstance(self.family, DensityGenerator) and not self.family.weighs_alike:
            return self.family
        if not self.texture.any():
            return None
        # The variance of log χ²(ν) is ψ′(ν/2), which is near 2/ν + 2/ν².
        return StudentT((1 + (1 + 2 * self.texture).sqrt()) / self.texture.clamp_min(1e-6))

    def truth(self) -> Tensor:
        """The scatter without any shrinkage that the user chose, which would be applied twice."""
        if self.recipe.shrinkage is not None or not self.shrinkage.any():
            return self.scatter
        plain = shrink(self.scatter, -self.shrinkage / (1 - self.shrinkage).clamp_min(1e-3))
        values, p = eigvalsh(plain).sort(-1).values, plain.shape[-1]
        # Too few samples leave a null space, whose power is about that of the weakest direction.
        seen = values > 1e-5 * values[:, -1:]
        weakest = values.masked_fill(~seen, torch.inf).amin(-1)
        floor = torch.where(seen.all(-1) | (self.samples > p), 2e-5 * trace(plain) / p, weakest)
        return add_identity(plain, floor * ~seen.all(-1) - values[:, 0].clamp_max(0))

    def draw(self, sets: int, count: int) -> Tensor:
        """``(sets, B, count, p)``."""
        (size, p), c = self.scatter.shape[:2], field_size(self.scatter)
        noise = torch.randn(sets, count, size, p, dtype=self.scatter.dtype, device=_CPU)
        if (law := self.law()) is not None:
            d = noise.real.new_full((size,), c * p)
            radii = law.in_double(_CPU).law(d).rsample(torch.Size((sets, count, size))) / c
            noise = noise * (radii.sqrt() / torch.linalg.vector_norm(noise, dim=-1)).unsqueeze(-1)
        noise = noise.to(self.scatter.device)
        return noise.transpose(1, 2) @ cholesky(self.truth()).mT

    def refitted(self, samples: Tensor, weights: Tensor | None) -> EllipticalFit:
        recipe = self.recipe
        family = recipe.family if recipe.family.unknowns() else self.family
        request = Request(
            VectorSamples,
            "the simulated clutter",
            samples,
            family,
            location=0 if recipe.location == "known" else recipe.location,
            sample_weight=weights,
            shrinkage=recipe.shrinkage or (self.shrinkage if self.shrinkage.any() else 0.0),
            structure=recipe.structure,
        )
        settings = Settings(tol=_TOLERANCE, on_failure="mask")
        if recipe.is_compound:
            return compound_fit(request, "auto", settings)
        return elliptical_fit(request, settings)


def _statistics(fit: EllipticalFit, cells: Tensor, steering: Tensor, detector: Detector) -> Tensor:
    """``(sets, B, S, cells)``, and NaN where a fit failed."""
    frames = whitener(fit.scaled_scatter()).mT
    cells = (cells - fit.location.unsqueeze(-2)) @ frames
    found = detector.statistic(cells.unsqueeze(-3), (steering @ frames).unsqueeze(-2))
    found = found.masked_fill(~fit.converged[..., None, None], torch.nan)
    return found.expand(-1, -1, steering.shape[-2], -1)


def _simulated(
    clutter: Clutter, weights: Tensor, steering: Tensor, detector: Detector, draws: int
) -> Tensor:
    """Statistics ``(B, S, draws)`` for steering ``(B, S, p)``."""
    sets = max(1, draws // _CELLS_TO_A_FIT)
    count, parts = weights.shape[-1], []
    reals = len(steering) * (count + _CELLS_TO_A_FIT) * steering.shape[-1]
    length = max(1, _REALS // reals)
    for start in range(0, sets, length):
        drawn = clutter.draw(min(length, sets - start), count + _CELLS_TO_A_FIT)
        fit = clutter.refitted(drawn[..., :count, :], None if (weights == 1).all() else weights)
        parts.append(_statistics(fit, drawn[..., count:, :], steering, detector))
    return torch.cat(parts).permute(1, 2, 0, 3).flatten(-2)


def _fitted(clutter: Clutter) -> tuple[Tensor, Tensor]:
    """The samples and their weights: of very many, those that weigh most."""
    assert clutter.recipe.samples is not None
    samples, weights = clutter.recipe.samples(clutter.number)
    weights = samples.real.new_ones(samples.shape[:2]) if weights is None else weights
    length = min(int(weights.count_nonzero(-1).max()), _MOST * samples.shape[-1])
    order = weights.argsort(stable=True, descending=True)[:, :length]
    return samples.take_along_dim(order.unsqueeze(-1), 1), weights.gather(-1, order)


def _held_out(
    clutter: Clutter, samples: Tensor, weights: Tensor, steering: Tensor, detector: Detector
) -> Tensor:
    """``(B, S, n)``: each fitted sample's statistic under a fit without its fold, or NaN."""
    length = samples.shape[1]
    places = torch.arange(length, device=samples.device)
    folds = torch.arange(min(_FOLDS, length), device=places.device)[:, None, None]
    held = (places % len(folds) == folds) & (weights > 0)
    found = _statistics(clutter.refitted(samples, weights * ~held), samples, steering, detector)
    return found.masked_fill(~held.unsqueeze(-2), torch.nan).nanmean(0)


def _anchored(clutter: Clutter, steering: Tensor, detector: Detector, draws: int) -> Tensor:
    """Null odds ``(B, S, draws)``, of the simulation's shape and the held-out samples' level.

    Shrinkage and structure smooth the clutter, so a simulation from the fit alone can be wrong
    tenfold along some steering vectors. The level's own error is drawn too.
    """
    samples, weights = _fitted(clutter)
    simulated = _simulated(clutter, weights, steering, detector, draws)
    if clutter.is_equivariant:
        return detector.odds(simulated)
    held = _held_out(clutter, samples, weights, steering, detector)
    roots, seen = (detector.odds(x).pow(1 / 3) for x in (simulated, held))
    roots, count = roots / roots.nanmean(-1, True), seen.isfinite().sum(-1, True)
    # With few samples, any two held-out statistics share the angle between their samples.
    count = count / (1 + (steering.shape[-1] / count).square().clamp_max(1))
    shapes = (count / (roots - 1).square().nanmean(-1, True)).nan_to_num(1).clamp(1, 1e6)
    errors = standard_gamma(shapes.cpu(), roots.shape).to(shapes.device) / shapes
    return (roots * seen.nanmean(-1, True) / errors).pow(3)


def _from_draws(null: Tensor, observed: Tensor) -> Tensor:
    """The observed value counts as one more draw, so no p-value is smaller than the draws show."""
    null = null.nan_to_num(torch.inf).sort(-1).values
    valid = null.isfinite().sum(-1, keepdim=True)
    if (2 * valid < null.shape[-1]).any():
        raise ConvergenceError(
            "Most fits to clutter simulated from this one fail, so it has no p-value. Fit more "
            "samples, or pass shrinkage."
        )
    below = torch.searchsorted(null, observed.contiguous()).minimum(valid)
    return (valid - below + 1).double() / (valid + 1)


@functools.lru_cache(maxsize=64)
def _log_survivals(detector: Detector, law: Sample) -> np.ndarray:
    return np.log(detector.survival(np.exp(_LOG_ODDS), law).clip(1e-300, 1))


def _by_formula(clutter: Clutter, detector: Detector, observed: Tensor) -> Tensor:
    count, p, c = float(clutter.samples), clutter.scatter.shape[-1], field_size(clutter.scatter)
    located = clutter.recipe.location != "known"
    # Tyler's is the least efficient of the usual weights.
    efficiency = 1 if clutter.family.weighs_alike else c * p / (c * p + 2)
    count = count * efficiency
    table = _log_survivals(detector, Sample(count - located, count + located, p, c))
    logs = np.interp(detector.odds(observed).log().numpy(force=True), _LOG_ODDS, table, left=0)
    return torch.as_tensor(logs, device=observed.device).exp()


def _shared(clutter: Clutter, detector: Detector, draws: int, observed: Tensor) -> Tensor:
    """Under the one law of a fit that is affine equivariant."""
    p, family = clutter.scatter.shape[-1], clutter.family
    is_plain = not detector.has_scale or clutter.law() is None
    is_usual = family.closed_form and not clutter.recipe.is_compound
    if family.weighs_alike or (is_plain and is_usual and clutter.samples >= _MANY * p):
        return _by_formula(clutter, detector, observed)
    identity = identity_like(clutter.scatter)[None]
    weights = clutter.samples.new_ones(1, min(int(clutter.samples), _MOST * p))
    draws = draws * max(1, min(_SHARED_DRAWS, 512 // p))
    null = _simulated(clutter._replace(scatter=identity), weights, identity[:, :1], detector, draws)
    return _from_draws(null.flatten(), observed)


def _kinds(clutter: Clutter) -> tuple[Clutter, Tensor]:
    """Rounded so that few problems differ, and the number of each problem's kind."""

    def rounded(x: Any) -> Any:
        is_plain = not isinstance(x, Tensor) or bool((x == x[0]).all())
        return x if is_plain else (4 * x.log2()).round().div(4).exp2()

    family, count = clutter.family.map(rounded), clutter.samples.round()
    clutter = clutter._replace(family=family, samples=count, texture=rounded(clutter.texture))
    own = [x for x in family.parameters().values() if isinstance(x, Tensor)]
    keys = torch.stack([count, clutter.texture, *own], -1)
    return clutter, keys.unique(dim=0, return_inverse=True)[1]


def p_values(
    clutter: Clutter, steering: Tensor, observed: Tensor, detector: Detector, draws: int
) -> Tensor:
    """Of the statistics ``(B, S, cells)``, for steering ``(B, S, p)``."""
    clutter = clutter._replace(scatter=clutter.scatter.to(double_dtype(clutter.scatter.dtype)))
    if not detector.has_scale and steering.shape[-1] == 1:
        return torch.ones_like(observed)
    if not detector.has_scale and clutter.family.directional and clutter.recipe.location == "known":
        clutter = clutter._replace(texture=0 * clutter.texture)
    found = torch.empty_like(observed)

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        if clutter.recipe.samples is None:
            rounded, kinds = _kinds(clutter)
            for kind in kinds.unique():
                (own,) = (kinds == kind).nonzero(as_tuple=True)
                found[own] = _shared(rounded.on(own[:1]), detector, draws, observed[own])
            return found
        length = math.ceil(_REALS / (draws * steering.shape[1]))
        for rows in torch.arange(len(found), device=found.device).split(length):
            null = _anchored(clutter.on(rows), steering[rows], detector, draws)
            found[rows] = _from_draws(null, detector.odds(observed[rows]))
    return found
