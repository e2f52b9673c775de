"""Fits of few vectors, weighed by the distances that they would have if left out.

With n near p, a sample draws the estimate so far toward itself that its own distance says little:
all look alike, the tails look light, and the scale is off. So a pilot fit is reweighted twice.
"""

from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..families import Family, Tyler
from ..families.base import SMALLEST_FORM
from ..fitting.batch import Batch
from ..fitting.chunks import merged, problems, where_true
from ..fitting.engine import fit, raised
from ..fitting.equations import balanced_forms
from ..fitting.failures import Status, is_lost, status_of
from ..fitting.problem import Problem
from ..fitting.samples import Frame, Samples, VectorSamples
from ..fitting.solution import Solution, Values, unknown_values
from ..fitting.structures import Dense
from ..fitting.unknowns import with_best_unknowns
from ..linalg.basics import (
    diagonal,
    factor_logdet,
    hermitian,
    identity_like,
    real_view,
    scaled,
    shrink,
    trace,
)
from ..linalg.factor import cholesky, whitener
from ..solver.loop import choose, either
from .any_rank import outer
from .nonlinear import nonlinear_scatter
from .repeats import Repeats
from .shrinkage import (
    FEW,
    best_amount,
    least_amount,
    left_out_amount,
    mildly_shrunk,
    pilot_family,
    with_choices,
)
from .units import with_units

_ROUNDS = 2
# The least form, relative to the typical one. Tyler's weight is infinite at the location.
_NEAREST = 1e-6
# In this many real dimensions, no repeated sample lies this near the location by chance.
_HOLIDAY_DIMENSIONS, _HOLIDAY_FORM = 10, 0.1


class _Moments(NamedTuple):
    origin: Tensor | None
    scatter: Tensor
    mass: Tensor
    # Of each sample with its twins: its leverage on the location, and what leaving it out takes
    # from the scatter.
    leverage: Tensor
    loss: Tensor


def _moments(problem: Problem, forms: Tensor, at_mean: bool, multiples: Tensor) -> _Moments:
    samples, family, share = problem.samples, problem.family, problem.samples.shares()
    weights = family.weight(forms, problem.d)
    origin, mass = None, weights * share
    leverage = torch.zeros_like(mass)
    if problem.free_location or at_mean:
        pulls = torch.ones_like(forms) if at_mean else family.location_weight(forms, problem.d)
        pulls = weights if pulls is None else pulls
        origin = None if at_mean else samples.middle(pulls * share)
        leverage = pulls.square() / weights.abs().clamp_min(1e-300)
        leverage = (leverage * share * multiples / samples.mean(leverage)).clamp_max(0.99)
    scatter = hermitian(samples.sum(mass, Frame(mass, origin)))
    return _Moments(origin, scatter, mass, leverage, mass * multiples / (1 - leverage))


def _typical(samples: Samples, forms: Tensor) -> Tensor:
    return (samples.mean_log(forms) / samples.mean((forms > SMALLEST_FORM).double())).exp()


def _floored(problem: Problem, forms: Tensor) -> Tensor:
    return forms + _NEAREST * _typical(problem.samples, forms)


def _without_holidays(problem: Problem, forms: Tensor, repeats: Repeats) -> Samples:
    """Repeated rows at the location, such as a closed market's, would collapse a law's scale."""
    samples, family = problem.samples, problem.family
    has_tails = family.has_loss and not family.weighs_alike
    if not has_tails or samples.c * samples.p < _HOLIDAY_DIMENSIONS:
        return samples
    near = (repeats.multiples > 1) & (forms < _HOLIDAY_FORM * _typical(samples, forms))
    return samples.without(near)


def _left_out(problem: Problem, moments: _Moments, amount: Tensor) -> Tensor:
    """Each sample's form under the shrunk scatter of the others, by Sherman and Morrison."""
    frame = Frame(whitener(shrink(moments.scatter, amount.view(-1))), moments.origin)
    forms, rest = problem.samples.view(frame).forms, 1 - moments.leverage
    leverage = (1 - amount) * moments.loss * forms / problem.samples.c
    return forms / (rest**2 * (1 - leverage).clamp_min(1e-12))


def _without_stale(scatter: Tensor, stale: Tensor) -> Tensor:
    """A channel that mostly stood still gets the usual variance, and no correlation."""
    variances = diagonal(scatter)
    usual = variances.masked_fill(stale, torch.nan).nanmedian(-1, keepdim=True).values
    apart = torch.diag_embed(variances.maximum(usual.nan_to_num(0))).to(scatter.dtype)
    return torch.where(stale.unsqueeze(-1) | stale.unsqueeze(-2), apart, scatter)


def in_its_scale(family: Family, scatter: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """At determinant 1, for a family that fixes no scale."""
    if family.fixes_scale:
        return scatter, weights
    logdet = factor_logdet(
        cholesky(scatter.nan_to_num(0) + scatter.isnan() * identity_like(scatter))
    )
    unit = (logdet / -scatter.shape[-1]).exp().unsqueeze(-1)
    return scatter * unit.unsqueeze(-1), weights * unit


def _reweighted(
    batch: Batch, is_final: bool, problem: Problem, pilot: Values, count: Any, stale: Tensor
) -> tuple[Values, Tensor]:
    """The values, and the amount of shrinkage."""
    assert isinstance(problem.samples, VectorSamples) and pilot.location is not None
    assert pilot.whitener is not None and pilot.forms is not None
    at_mean, located = batch.location == "mean", batch.location != "known"
    origin = real_view(pilot.location).unsqueeze(-1) if problem.free_location else None
    if problem.samples.resident and 0 < problem.samples.count < FEW * batch.p:
        repeats = Repeats.of_near(problem.samples, *problem.samples.centred(origin))
    else:
        repeats = Repeats.of(problem.samples)
    samples = cast(VectorSamples, _without_holidays(problem, pilot.forms, repeats))
    samples, unseen, missing = samples.filled(Frame(pilot.whitener, origin))
    problem = problem._replace(samples=samples)
    repeats = repeats.where(count + pilot.forms.new_zeros(samples.size, 1) < FEW * batch.p)
    count = (repeats.effective_count(samples) - int(located)).clamp_min(1)
    # What the gaps hide, relative to what is seen, stays as in the pilot.
    seen = samples.sum(pilot.weights * samples.share, Frame(unseen, origin))
    unseen = unseen / trace(seen)[:, None, None]
    known, forms = problem._replace(family=Tyler()), pilot.forms
    if not problem.family.weighs_alike:
        forms = problem.d / pilot.weights.abs().clamp_min(1e-300)
        forms = _floored(problem, forms.where(pilot.weights != 0, pilot.forms))

    def moments_at(known: Problem, forms: Tensor) -> tuple[_Moments, Tensor, Tensor]:
        found = _moments(known, forms, at_mean, repeats.multiples)
        hidden = unseen * trace(found.scatter)[:, None, None]
        found = found._replace(scatter=found.scatter + hidden)
        exact = partial(left_out_amount, samples, found.origin, found.scatter, found.loss, count)
        rough = partial(best_amount, found.scatter, count, batch.c, batch.dtype)
        return found, hidden, either(count < 2 * batch.p, exact, rough)

    if problem.family.weighs_alike:
        known = problem
    for _ in range(0 if problem.family.weighs_alike else _ROUNDS):
        moments, _, amount = moments_at(known, forms)
        forms = _left_out(problem, moments, amount) * batch.p / (batch.p - missing).clamp_min(1)
        forms = _floored(problem, forms)
        # Only a fit that follows can collapse onto a sample.
        bounded = problem._replace(free_location=problem.free_location and not is_final)
        known = with_best_unknowns(bounded, forms)._replace(free_location=problem.free_location)
        forms = balanced_forms(known, forms) if known.family.fixes_scale else forms

    moments, hidden, amount = moments_at(known, forms)
    if is_final and batch.request.shrinkage == "nonlinear":
        scatter = nonlinear_scatter(
            samples, moments.mass, moments.scatter, located, hidden, repeats.firsts
        )
        scatter = shrink(scatter, 0 * amount.view(-1) + least_amount(batch.p, batch.dtype))
    else:
        scatter = shrink(moments.scatter, amount.view(-1))
    if located and not known.family.weighs_alike:
        scatter = scatter * (1 + 1 / count).unsqueeze(-1)  # Bessel's correction
    scatter = _without_stale(scatter, stale)
    weights = known.family.weight(forms, known.d).masked_fill(samples.shares() == 0, 0)
    scatter, weights = in_its_scale(known.family, scatter, weights)
    location = samples.location(Frame(scatter, moments.origin))
    return Values(scatter, weights, location, unknown_values(batch, known)), amount


def has_few(batch: Batch) -> Tensor:
    """``(B,)``. Gaps count as few samples, since a filled sample also hides its own distance."""
    few = torch.as_tensor(batch.effective_count() < FEW * batch.p, device=batch.home)
    return (few | (not batch.request.kind.is_complete)).reshape(-1).expand(batch.size)


def _pilot(batch: Batch) -> Solution:
    """The family's own fit, unless the samples are few or it degenerates."""
    few = has_few(batch) & (not batch.family.weighs_alike)
    quiet = mildly_shrunk(batch)._replace(
        settings=batch.settings._replace(exact=True, on_failure="mask")
    )
    safe = quiet._replace(settings=quiet.settings._replace(method="auto"))
    safe = safe.with_family(pilot_family(batch))
    found = fit(safe if few.all() else quiet)
    if not few.all() and (unsafe := few | (status_of(found.verdicts) == Status.DEGENERATE)).any():
        plain: Any = {"state": None, "scale_variance": None, "history": None}
        both = (
            x._replace(values=x.values._replace(unknowns=()), **plain) for x in (fit(safe), found)
        )
        found = choose(unsafe, *both)._replace(history=found.history)
    return raised(batch, found)


def reweighted_fit(batch: Batch, is_final: bool = True) -> tuple[Batch, Solution]:
    """The batch with the amount chosen, and the solution."""
    given, batch = batch, with_units(batch)
    pilot = _pilot(batch)
    index = where_true(~is_lost(pilot.verdicts))
    columns = pilot.values, batch.effective_count(), batch.rows.stale
    parts = [_reweighted(batch, is_final, x, *own) for x, own in problems(batch, index, columns)]
    blank = torch.full((batch.size,), torch.nan, dtype=torch.float64, device=batch.home)
    lost = Values(*pilot.values[:3], (blank,) * len(batch.family.unknowns()))
    values, amount = merged((lost, blank.unsqueeze(-1)), index, parts, batch.home)
    units: Any = batch.rows.units
    scatter = scaled(values.scatter, outer(units)).to(batch.dtype)
    values = values._replace(scatter=scatter, location=scaled(values.location, units))
    return given.with_rows(shrinkage=amount), pilot._replace(values=values)


def held_out_values(batch: Batch) -> Values:
    """Those of a dense fit under "auto", with NaN where it fails."""
    dense = batch._replace(request=batch.request._replace(structure=Dense()))
    _, solution = reweighted_fit(dense._replace(settings=batch.settings.for_pilot()), False)
    return solution.values


def with_held_out_tails(batch: Batch) -> tuple[Batch, tuple[Tensor, ...]]:
    """The batch with its family's unknown parameters filled in, and their values."""
    quiet = batch._replace(settings=batch.settings.for_pilot())
    values = held_out_values(batch).unknowns
    if not (few := has_few(batch)).all():
        values = choose(few, values, fit(with_choices(quiet)).values.unknowns)
    # A problem that is lost must still fail for its own reason.
    found = {k: x.nan_to_num(1).unsqueeze(-1) for k, x in zip(batch.family.unknowns(), values)}
    return batch.with_family(batch.family.replace(**found)), values
