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
from ..fitting.samples import Frame, VectorSamples
from ..fitting.samples.base import total
from ..fitting.solution import Solution
from ..fitting.structures import Dense
from ..fitting.structures.low_rank import Ranked
from ..linalg.basics import frobenius_inner, real_embedding, shrink, trace
from ..linalg.eigenpairs import eigenpairs
from ..linalg.functions import eigenvalues
from .pilots import from_pilot
from .repeats import Repeats
from .units import with_units

# With fewer samples a channel, one's own distance misleads, and so do its repeats.
FEW = 5
_PILOT_RANGE = (1e-3, 0.5)
_CANDIDATES, _LARGEST_LOGIT = 64, 7.0


def least_amount(p: int, dtype: torch.dtype) -> float:
    """It keeps a scatter definite in this precision, where the channels are dependent."""
    return max(4 * p * torch.finfo(dtype).eps, 1e-9)


def _candidates(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The amounts, and under each the eigenvalues ``(B, p)`` that have mean 1."""
    ends = math.log(least_amount(values.shape[-1], dtype)), _LARGEST_LOGIT
    amounts = torch.linspace(*ends, _CANDIDATES, dtype=values.dtype, device=values.device).sigmoid()
    return amounts, torch.lerp(values.clamp_min(0).unsqueeze(-1), values.new_ones(()), amounts)


def _surprise(forms: Tensor, leverage: Tensor, p: int) -> Tensor:
    """Less log det Σ, −log of the density of a left-out sample's direction, over c/2."""
    return p * forms.clamp_min(1e-300).log() - (p - 1) * (1 - leverage).clamp_min(1e-12).log()


def _likeliest(amounts: Tensor, losses: Tensor, count: Tensor, c: int) -> Tensor:
    """The candidates are averaged by their likelihood, which keeps ρ smooth."""
    return ((-c / 2 * count * losses).softmax(-1) * amounts).sum(-1, keepdim=True)


def best_amount(scatter: Tensor, count: Tensor, c: int, dtype: torch.dtype) -> Tensor:
    """The ρ ``(B, 1)`` under which a new sample's direction is likeliest.

    That is what a detector or a portfolio needs, since both use the inverse. Leaving each of
    ``count`` samples out is approximated with their mean leverage.
    """
    p = scatter.shape[-1]
    values = eigenvalues(scatter * (p / trace(scatter))[:, None, None]).clamp_min(0)
    amounts, shrunk = _candidates(values, dtype)
    forms = (values.unsqueeze(-1) / shrunk).sum(1)
    losses = shrunk.log().sum(1) + _surprise(forms, (1 - amounts) * forms / count, p)
    return _likeliest(amounts, losses, count, c)


def left_out_amount(
    samples: VectorSamples, origin: Tensor | None, scatter: Tensor, mass: Tensor, count: Tensor
) -> Tensor:
    """``best_amount`` with each sample's own leverage, so that a few near twins cannot set it."""
    p, size = samples.p, trace(scatter)[:, None, None] / samples.p
    values, vectors = eigenpairs(scatter / size)
    amounts, shrunk = _candidates(values, samples.result_dtype)
    turn, losses = real_embedding(vectors.mH / size.sqrt()), []
    for block, own, share in zip(
        samples.centred(origin), *map(samples.parts, (mass, samples.shares()))
    ):
        powers = turn.bmm(block).square().unflatten(1, (p, -1)).sum(2)
        forms = powers.mT.bmm(shrunk.reciprocal())
        losses.append(
            share.unsqueeze(1).bmm(_surprise(forms, (1 - amounts) * own.unsqueeze(-1) * forms, p))
        )
    mean = samples.ranks.sum(total(losses)).squeeze(1)
    return _likeliest(amounts, shrunk.log().sum(1) + mean, count, samples.c)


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
        count = Repeats.of(samples).where(count < FEW * samples.p).effective_count(samples)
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
    if shrinks and batch.request.shrinkage == "nonlinear" and batch.size:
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
