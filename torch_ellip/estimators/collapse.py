"""Likelihoods that can rise without bound on sound data, and what is returned when one does.

A fit first looks for a local maximum, as usual. Only a problem that finds none gets the stand-in.
"""

import torch
from torch import Tensor

from ..fitting.batch import Batch
from ..fitting.engine import fit, raised
from ..fitting.failures import Status, status_of
from ..fitting.solution import Solution
from ..fitting.structures.low_rank import Ranked
from ..solver.loop import choose
from .held_out import held_out_values, in_its_scale, reweighted_fit
from .shrinkage import with_fixed_weights

# A fit has collapsed after this many steps, or if one weight has grown this much.
_PATIENCE, _RUNAWAY = 200, 30.0


def _attempt(batch: Batch, is_patient: bool) -> Solution:
    budget = batch.settings.budget if is_patient else min(batch.settings.budget, _PATIENCE)
    settings = batch.settings._replace(on_failure="mask", max_iter=budget, exact=True)
    return fit(batch._replace(settings=settings))


def _replaced(flags: Tensor, other: Solution, found: Solution) -> Solution:
    def plain(x: Solution) -> Solution:
        values = x.values._replace(whitener=None, forms=None)
        return x._replace(values=values, state=None, history=None)

    return choose(flags, plain(other), plain(found))._replace(history=found.history)


def _of_low_rank(batch: Batch, few: Tensor) -> Solution:
    """A low rank can turn toward a few samples, whose weights then grow. They are held instead."""
    found, held = _attempt(batch, not few.all()), held_out_values(batch).weights
    growth = found.values.weights.detach() / held.detach()
    runaway = growth.nan_to_num(0).amax(-1) > _RUNAWAY * growth.nanmedian(-1).values
    if not (lapsed := few & (runaway | (found.verdicts > 0))).any():
        return found
    other = _attempt(with_fixed_weights(batch, held), is_patient=True)
    share = torch.ones_like(held) if batch.rows.sample_weight is None else batch.rows.sample_weight
    level = (held.nan_to_num(1) * share).sum(-1) / share.sum(-1)
    scatter, held = in_its_scale(batch.family, other.values.scatter * level[:, None, None], held)
    values = other.values._replace(scatter=scatter.to(batch.dtype), weights=held)
    return _replaced(lapsed, other._replace(values=values), found)


def _with_gaps(batch: Batch) -> tuple[Batch, Solution]:
    """Channels that are seldom seen together can be filled so that they seem dependent."""
    found = _attempt(batch, is_patient=False)
    status = status_of(found.verdicts)
    if not (lapsed := (status > 0) & (status <= Status.DEGENERATE)).any():
        return batch, found
    shrunk, other = reweighted_fit(batch._replace(settings=batch.settings.for_pilot()))
    assert isinstance(shrunk.rows.shrinkage, Tensor)
    amount = shrunk.rows.shrinkage.where(lapsed.unsqueeze(-1), 0)
    return batch.with_rows(shrinkage=amount), _replaced(lapsed, other, found)


def fit_without_collapse(batch: Batch) -> tuple[Batch, Solution]:
    """The batch with any shrinkage that it took, and the solution."""
    request = batch.request
    if isinstance(request.structure, Ranked) and not batch.family.weighs_alike:
        few = torch.as_tensor(batch.effective_count() <= 2 * batch.p, device=batch.home).view(-1)
        if batch.size and any(batch.counts) and few.any():
            return batch, raised(batch, _of_low_rank(batch, few))
    is_plain = request.structure.is_dense and batch.rows.shrinkage is None
    if is_plain and not request.kind.is_complete and batch.settings.max_iter is None:
        batch, solution = _with_gaps(batch)
        return batch, raised(batch, solution)
    return batch, fit(batch)
