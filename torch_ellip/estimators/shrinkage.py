"""A data-driven amount of shrinkage."""

import torch
from torch import Tensor

from .._arrays import as_companion
from ..families.base import Parameter
from ..fitting.arguments import is_auto
from ..fitting.batch import Batch
from ..fitting.engine import fit
from ..fitting.problem import Problem
from ..fitting.samples import Frame
from ..fitting.solution import Values
from ..linalg.basics import frobenius_inner, real_view, trace, traceless
from .pilots import from_pilot

_PILOT_RANGE = (1e-3, 0.5)


def _amount(problem: Problem, pilot: Values, count: Parameter) -> Tensor:
    """Ledoit and Wolf's ratio of noise to structure, on the samples as a pilot fit weighs them."""
    samples, weights, location = problem.samples, pilot.weights, pilot.location
    share, frame = samples.shares(), Frame(weights)
    n = pilot.unknowns[0].unsqueeze(-1) if problem.n is None else problem.n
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
    noise = noise / count
    return noise / torch.maximum(structure, noise).clamp_min(1e-300)


def with_chosen_shrinkage(batch: Batch) -> Batch:
    """For "auto", the batch with the amount that a pilot fit suggests."""
    if not is_auto(batch.request.shrinkage):
        return batch
    # The pilot needs only enough shrinkage to exist when there are few samples.
    count, n = batch.effective_count(), batch.p if batch.rows.n is None else batch.rows.n
    mild = as_companion((batch.p / (n * count + 1e-100)) ** 2, "", torch.float64, batch.home)
    first = batch.with_rows(shrinkage=mild.clamp(*_PILOT_RANGE), whitener=None, origin=None)
    pilot = fit(first._replace(settings=batch.settings.for_pilot()))
    amount = from_pilot(batch, pilot, _amount, pilot.values, count)
    return batch.with_rows(shrinkage=amount, verdicts=pilot.verdicts)
