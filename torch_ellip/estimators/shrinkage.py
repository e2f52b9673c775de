"""What a fit can choose for itself: the amount of shrinkage, and a structure's rank."""

import math
from typing import Any

import torch
from torch import Tensor

from .._arrays import as_companion, double_dtype
from ..errors import InputError
from ..families import Family, Gaussian, StudentT, Tyler
from ..fitting.batch import Batch
from ..fitting.engine import fit
from ..fitting.problem import Problem
from ..fitting.samples import Frame
from ..fitting.solution import Solution
from ..fitting.structures import Dense
from ..fitting.structures.low_rank import Ranked
from ..linalg.basics import frobenius_inner, shrink, trace
from ..linalg.functions import eigenvalues
from .pilots import from_pilot
from .units import with_units

_PILOT_RANGE = (1e-3, 0.5)
_CANDIDATES, _LARGEST_LOGIT = 64, 7.0


def least_amount(p: int, dtype: torch.dtype) -> float:
    """It keeps a scatter definite in this precision, where the channels are dependent."""
    return max(4 * p * torch.finfo(dtype).eps, 1e-9)


def best_amount(scatter: Tensor, count: Tensor, c: int, dtype: torch.dtype) -> Tensor:
    """The ρ ``(B, 1)`` under which a new sample's direction is likeliest.

    That is what a detector or a portfolio needs, since both use the inverse. Leaving each of
    ``count`` samples out is approximated with their mean leverage, as in generalized
    cross-validation. The candidates are averaged by their likelihood, which keeps ρ smooth.
    """
    p = scatter.shape[-1]
    values = eigenvalues(scatter * (p / trace(scatter))[:, None, None]).clamp_min(0).unsqueeze(-1)
    ends = math.log(least_amount(p, dtype)), _LARGEST_LOGIT
    amounts = torch.linspace(*ends, _CANDIDATES, dtype=values.dtype, device=values.device).sigmoid()
    shrunk = torch.lerp(values, values.new_ones(()), amounts)
    forms = (values / shrunk).sum(1)
    rest = (1 - (1 - amounts) * forms / count).clamp_min(1e-12)
    losses = shrunk.log().sum(1) + p * forms.log() - (p - 1) * rest.log()
    return ((-c / 2 * count * losses).softmax(-1) * amounts).sum(-1, keepdim=True)


def mildly_shrunk(batch: Batch) -> Batch:
    """With only enough shrinkage for a pilot to exist when there are few samples."""
    count, n = batch.effective_count(), batch.p if batch.rows.n is None else batch.rows.n
    mild = as_companion((batch.p / (n * count + 1e-100)) ** 2, "", torch.float64, batch.home)
    return batch.with_rows(shrinkage=mild.clamp(*_PILOT_RANGE), whitener=None, origin=None)


def with_fixed_weights(batch: Batch, weights: Tensor) -> Batch:
    """The Gaussian fit of the samples under these weights, whose scatter is right up to scale."""
    given = batch.rows.sample_weight
    weights = weights.nan_to_num(1).abs() * (1 if given is None else given)
    return batch.with_family(Gaussian()).with_rows(sample_weight=weights)


def pilot_family(batch: Batch) -> Family:
    """With gaps, Tyler's location could rest on several samples at once, in different channels."""
    return Tyler() if batch.request.kind.is_complete else StudentT(float(batch.c * batch.p))


def _pilot(batch: Batch) -> Solution:
    """Its weights undo any textures, unless the family is to ignore them."""
    family = Gaussian() if batch.family.weighs_alike else pilot_family(batch)
    batch = batch.with_rows(n=float(batch.p)) if batch.rows.n is None else batch
    request = batch.request._replace(structure=Dense())
    first = batch._replace(request=request, settings=batch.settings.for_pilot())
    return fit(mildly_shrunk(first.with_family(family)))


def _mean_and_count(
    problem: Problem, weights: Tensor, count: Any, located: bool
) -> tuple[Tensor, Tensor]:
    """The weighted mean of trace 1, and how many Gaussian vectors would make it as accurate."""
    samples = problem.samples
    mass = weights * samples.shares()
    mean = samples.sum(mass, Frame(mass, samples.middle(mass) if problem.free_location else None))
    unit = trace(mean).unsqueeze(-1)
    mean, count = mean / unit.unsqueeze(-1), count + 0 * unit
    if samples.has_location:
        return mean, (count - int(located)).clamp_min(1)
    norm2 = frobenius_inner(mean, mean).unsqueeze(-1)
    spread = samples.mean((weights / unit).square() * samples.squared_norms(Frame(mass))) - norm2
    # A few matrices can agree by chance, so the noise is at least a Wishart's.
    freedom = (1 + (2 - samples.c) * norm2) / spread.clamp_min(1e-100)
    count = count * (freedom if problem.n is None else freedom.minimum(problem.n)).clamp_max(1e6)
    # A null space that so few vectors could leave is no fact about the channels.
    rank = (eigenvalues(mean.detach()) > 1e-7 / samples.p).sum(-1, keepdim=True)
    return mean, torch.where((rank < samples.p) & (count < 3 * rank), count.minimum(rank), count)


def _structured_mean(batch: Batch, pilot: Solution) -> Tensor:
    least = _PILOT_RANGE[0]
    fixed = with_fixed_weights(batch, pilot.values.weights).with_rows(n=1.0, shrinkage=least)
    scatter = fit(fixed._replace(settings=batch.settings.for_pilot())).values.scatter
    scatter = scatter.to(double_dtype(batch.dtype)).nan_to_num(1)
    return shrink(scatter, scatter.real.new_full((batch.size,), -least / (1 - least)))


def with_choices(batch: Batch) -> Batch:
    """The batch with the rank, and for "auto" the amount, that a pilot fit suggests."""
    structure, shrinks = batch.request.structure, isinstance(batch.request.shrinkage, str)
    if shrinks and batch.request.shrinkage == "nonlinear":
        raise InputError(
            'shrinkage="nonlinear" is for vectors, with no structure or regularization. Use "auto".'
        )
    if not structure.is_dense:
        n = batch.p if batch.rows.n is None else batch.rows.n
        zeros = torch.zeros(batch.size, 1, dtype=torch.float64, device=batch.home)
        batch = batch.with_rows(
            rank=structure.rank_for(zeros + n * batch.effective_count(), batch.p)
        )
    lacks_rank = isinstance(structure, Ranked) and structure.rank is None
    if not (shrinks or lacks_rank):
        return batch
    standard = with_units(batch._replace(request=batch.request._replace(structure=Dense())))
    pilot = _pilot(standard)
    if shrinks:
        batch = standard if structure.is_dense else with_units(batch)
    batch = batch.with_rows(verdicts=pilot.verdicts)
    columns = pilot.values.weights, batch.effective_count(), batch.location != "known"

    def rank(problem: Problem, *own: Any) -> Tensor:
        assert isinstance(structure, Ranked)
        with torch.no_grad():
            return structure.chosen_rank(*_mean_and_count(problem, *own))

    def amount(problem: Problem, *own: Any) -> Tensor:
        mean, count = _mean_and_count(problem, *own[:-1])
        layout = batch.p, batch.c, problem.rank
        count = count * Dense().freedom(*layout) / structure.freedom(*layout)
        return best_amount(mean if own[-1] is None else own[-1], count, batch.c, batch.dtype)

    if lacks_rank:
        batch = batch.with_rows(rank=from_pilot(batch, pilot, rank, *columns).nan_to_num(0).long())
    if not shrinks:
        return batch
    scatter = None if structure.is_dense else _structured_mean(batch, pilot)
    return batch.with_rows(shrinkage=from_pilot(batch, pilot, amount, *columns, scatter))
