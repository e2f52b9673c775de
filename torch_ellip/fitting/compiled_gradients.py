"""Gradients of the problems that a kernel solved, with no graph through their samples.

The kernel differentiates in the data and in each sample's weight. Autograd carries the latter on
to n, the family's parameters and ``sample_weight``, and supplies the weights' slopes.
"""

from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .._arrays import as_companion, as_numpy, double_dtype, empty, load, split_batch
from ..errors import ConvergenceError
from ..families.base import SMALLEST_FORM
from ..kernels import fits as kernels
from ..linalg.basics import factor_logdet, field_view
from ..linalg.factor import cholesky, nudge_adjoint
from ..linalg.first_order import first_order
from ..linalg.threads import team
from ..solver.implicit import UNSOLVED_ADJOINT
from ..solver.loop import take
from .batch import Batch, Rows
from .compiled import LOCATES, columns_of
from .problem import Problem
from .samples.base import Population, Samples
from .solution import Solution, State, Values, output_weights, unknown_names, unknown_values
from .unknowns import Profile, completed, filled, sensitivity

# The kernel takes the unshrunk forms as a part of the shrunk ones, which divides by 1 − ρ.
_MOST_SHRINKAGE = 0.9999


def applies(batch: Batch) -> bool:
    weights, amount = batch.rows.sample_weight, batch.rows.shrinkage
    if batch.rows.units is not None:
        return False
    # A kernel hides the samples of weight 0, which still have a derivative in that weight.
    if weights is not None and weights.requires_grad and not weights.all():
        return False
    return not (
        unknown_names(batch) and amount is not None and np.any(as_numpy(amount) > _MOST_SHRINKAGE)
    )


class _Weighing(NamedTuple):
    """What the equations take from the family. With unknowns, it has their ``profile``."""

    problem: Problem
    location: str
    coordinates: Tensor | None
    profile: Profile | None

    def at(self, coordinates: Tensor | None) -> Problem:
        return self.problem if coordinates is None else completed(self.problem, coordinates)

    def factors(self, forms: Tensor, known: Problem) -> tuple[Tensor, Tensor | None]:
        """Each sample's factor in the scatter's equation, and in the location's."""
        q, share = forms.clamp_min(SMALLEST_FORM), known.samples.share
        weights = known.family.weight(q, known.d) * (share / cast(Tensor, known.n))
        if self.location != "joint":
            return weights, torch.ones_like(q) * share if self.location == "mean" else None
        pulls = known.family.location_weight(q, known.d)
        return weights, weights if pulls is None else pulls * share

    @property
    def is_tracked(self) -> bool:
        samples, family, n = self.problem[:3]
        parts = (samples.share, n, *family.parameters().values())
        return any(getattr(part, "requires_grad", False) for part in parts)


def _slope(values: Tensor | None, leaf: Tensor) -> Tensor | None:
    if values is None or not values.requires_grad:
        return None
    ones = values.new_ones(()).expand_as(values)
    return torch.autograd.grad(values, leaf, ones, retain_graph=True, allow_unused=True)[0]


@torch.enable_grad()
def _linearized(
    weighing: _Weighing, forms: Tensor, plain: Tensor
) -> tuple[kernels.Terms, Any, Any]:
    """The samples' terms, and the unknowns' slopes in log det Σ and in their score."""
    q, coordinates, known = forms.detach().requires_grad_(), weighing.coordinates, weighing.problem
    if coordinates is not None:
        # A copy of the coordinates for each sample gives each weight its own slopes.
        each = [x.expand_as(q).clone().requires_grad_() for x in coordinates.split(1, -1)[1:]]
        known = filled(known, each)
    weights, pulls = weighing.factors(q, known)
    slopes, columns, by_logdet, by_score = _slope(weights, q), None, None, None
    if coordinates is not None and weighing.profile is not None:
        by_score, by_log_form = (x[:, 1:] for x in sensitivity(weighing.profile, coordinates))
        # No unknown feels the scale of Σ, which moves every log form and log det together.
        by_logdet = by_log_form.sum(-1) / known.samples.p
        by_form = (by_log_form / plain.clamp_min(SMALLEST_FORM).unsqueeze(1)).unbind(1)
        along = torch.autograd.grad(weights.sum(), each, retain_graph=True)
        columns = torch.stack([x for pair in zip(along, by_form) for x in pair]).movedim(0, -1)
    terms = forms, weights, slopes, pulls, slopes if pulls is weights else _slope(pulls, q), columns
    return kernels.Terms(*map(as_numpy, terms)), by_logdet, by_score


class _Solved(torch.autograd.Function):
    """From the data, the centre, ρ, the two factors and the score, to the root's values."""

    @staticmethod
    def forward(ctx: Any, root: Any, weighing: _Weighing, tolerance: float, *inputs: Any) -> Any:
        (values, plain), ctx.weighing, ctx.tolerance = root, weighing, tolerance
        ctx.set_materialize_grads(False)
        ctx.amount = inputs[2] if isinstance(inputs[2], float) else None
        tensors = (x if isinstance(x, Tensor) else None for x in inputs)
        ctx.save_for_backward(values.location, values.whitener, values.forms, plain, *tensors)
        # The caller may write to the location, which is returned as it is.
        copies = (x if x is None else x.clone() for x in (values.location, weighing.coordinates))
        aliases = (x.detach() for x in (values.scatter, values.whitener, values.forms))
        return *copies, *aliases

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        with torch.no_grad():
            found = _solve_adjoint(ctx, saved, wanted, *gradients)
        source = saved[4 + wanted.index(True)]
        return (
            None,
            None,
            None,
            *(first_order(x, source) if w else None for x, w in zip(found, wanted)),
        )


def _solve_adjoint(ctx: Any, saved: Any, wanted: tuple[bool, ...], *cotangents: Any) -> Any:
    location, coordinates, scatter, whitener, forms = cotangents
    root_location, root_whitener, root_forms, plain, data, _, amount, *_ = saved
    weighing, amount = ctx.weighing, ctx.amount if amount is None else amount
    if whitener is not None:
        through = root_whitener.mH @ nudge_adjoint(root_whitener, whitener) @ root_whitener
        scatter = through if scatter is None else scatter + through
    gradient: Any = empty(data.shape, data.dtype, data.device) if any(wanted[:2]) else None
    factors = [
        empty(root_forms.shape, torch.float64, data.device) if w else None for w in wanted[3:5]
    ]
    problem = weighing.problem
    share = problem.samples.share if isinstance(problem.samples.share, Tensor) else None
    terms, by_logdet, by_score = _linearized(weighing, root_forms, plain)
    numbers = [0.0 if amount is None else amount]
    for j, slope in enumerate(() if by_logdet is None else by_logdet.split(1, -1), 1):
        numbers += [0.0 if coordinates is None else coordinates[:, j, None], slope]
    parameters = columns_of(tuple(numbers), len(data))
    inputs = kernels.Inputs(*map(as_numpy, (data, share, parameters, root_location, root_whitener)))
    given = kernels.Cotangents(*map(as_numpy, (scatter, location, forms)))
    results = kernels.Gradients(*map(as_numpy, (gradient, *factors)))
    model = (
        problem.family.fixes_scale,
        LOCATES[weighing.location],
        amount is not None,
        problem.n is None,
    )
    report = kernels.fit_gradient(inputs, terms, given, results, *model, ctx.tolerance, team())
    if report[:, 0].any():
        raise ConvergenceError(UNSOLVED_ADJOINT)
    columns = torch.from_numpy(report)
    for_centre = -gradient.sum(1, dtype=root_location.dtype) if wanted[1] else None
    for_amount = columns[:, 1:2].sum_to_size(amount.shape) if wanted[2] else None
    for_score = (columns[:, 2:, None] * by_score).sum(1) if wanted[5] else None
    return gradient, for_centre, for_amount, *factors, for_score


def _weighing(batch: Batch, rows: Rows, data: Tensor, root: Any, state: State) -> _Weighing:
    given, logdet, (values, plain) = rows.sample_weight, state.mean_logdet, root
    share = 1 / batch.counts[0] if given is None else given / given.sum(-1, keepdim=True)
    samples = cast(Samples, Population(data.shape, batch.c, share, data.device, batch.ranks))
    if logdet is not None and given is not None and given.requires_grad:
        logdet = samples.mean(factor_logdet(cholesky(data.detach().to(double_dtype(data.dtype)))))
    n: Any = rows.n
    if state.coordinates is not None and n is not None:
        n = as_companion(n, "n", torch.float64, data.device)
    family, free = batch.family_with(rows.parameters), batch.location == "joint"
    problem = Problem(samples, family, n, None, free, mean_logdet=logdet)
    with torch.no_grad():
        profile = None if state.coordinates is None else Profile.of(problem, plain, values.whitener)
    return _Weighing(problem, batch.location, state.coordinates, profile)


def tracked_values(batch: Batch, index: Tensor | None, solution: Solution, tolerance: float) -> Any:
    """The values at ``index``, or a lean batch's whitener, with their gradients."""
    own: Any = batch.rows, solution.values, solution.state
    rows, values, state = own if index is None else take(own, index)
    dims = 1 + batch.request.kind.event_dims
    (data,) = split_batch(batch.data, batch.shape, dims, batch.size, index)
    data = data.to(batch.dtype) if isinstance(data, Tensor) else load(data, batch.dtype, batch.home)
    # Autograd cannot see a write to a NumPy array, nor save a tensor made in inference mode.
    data = data.clone() if data.is_inference() or batch.data is not batch.request.data else data
    root = values, values.forms if state.plain_forms is None else state.plain_forms
    weighing, given = _weighing(batch, rows, data, root, state), rows.sample_weight
    factors, score = (None, None), None
    if weighing.is_tracked:
        factors = weighing.factors(values.forms, weighing.at(state.coordinates))  # type: ignore[assignment]
        if weighing.profile is not None:
            score = weighing.profile.score(state.coordinates.clone().requires_grad_())[1]
    centre = None if rows.centre is None else field_view(rows.centre.squeeze(-1), batch.c == 2)
    inputs = data, centre, rows.shrinkage, *factors, score
    location, coordinates, scatter, whitener, forms = _Solved.apply(
        root, weighing, tolerance, *inputs
    )
    if batch.settings.lean:
        return whitener
    known = weighing.at(coordinates)
    weights = output_weights(known.family, forms, known.d, None if given is None else given == 0)
    unknowns = unknown_values(batch, known)
    return Values(
        scatter, weights, location if centre is None else centre, unknowns, whitener, forms
    )
