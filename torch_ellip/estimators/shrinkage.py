"""A data-driven amount of shrinkage."""

import torch
from torch import Tensor

from ..fitting.arguments import is_auto
from ..fitting.batch import Batch
from ..fitting.engine import fit
from ..fitting.problem import Problem
from ..fitting.samples import Frame
from ..linalg.basics import frobenius_inner, real_view, trace, traceless
from .pilots import effective_count, from_pilot

_PILOT_RANGE = (1e-3, 0.5)


def _amount(
    problem: Problem, weights: Tensor, location: Tensor | None, unknowns: tuple[Tensor, ...]
) -> Tensor:
    """Ledoit and Wolf's ratio of noise to structure, on the samples as a pilot fit weighs them."""
    samples = problem.samples
    share, frame = samples.shares(), Frame(weights)
    n = unknowns[0].unsqueeze(-1) if problem.n is None else problem.n
    if problem.free_location and location is not None:
        frame = frame._replace(origin=real_view(location).unsqueeze(-1))
    mean = samples.sum(weights * share, frame)
    unit = trace(mean).unsqueeze(-1)
    mean, weights = mean / unit.unsqueeze(-1), weights / unit
    spread = samples.mean(weights.square() * samples.squared_norms(frame))
    norm2 = frobenius_inner(mean, mean).unsqueeze(-1)
    # A few matrices can agree by chance, so the noise is at least a Wishart's.
    noise = torch.maximum(spread - norm2, (1 - norm2) / n)
    structure = frobenius_inner(traceless(mean), traceless(mean)).unsqueeze(-1)
    noise = noise / samples.effective_count()
    return noise / torch.maximum(structure, noise).clamp_min(1e-300)


def with_chosen_shrinkage(batch: Batch) -> Batch:
    """For "auto", the batch with the amount that a pilot fit suggests."""
    if not is_auto(batch.request.shrinkage):
        return batch
    # The pilot needs only enough shrinkage to exist when there are few samples.
    rank = effective_count(batch) * (batch.p if batch.rows.n is None else batch.rows.n)
    mild = (batch.p / rank).square().clamp(*_PILOT_RANGE)
    first = batch.with_rows(shrinkage=mild, whitener=None, origin=None)
    pilot = fit(first._replace(settings=batch.settings.for_pilot()))
    values = pilot.values
    amount = from_pilot(batch, pilot, _amount, values.weights, values.location, values.unknowns)
    return batch.with_rows(shrinkage=amount, verdicts=pilot.verdicts)
