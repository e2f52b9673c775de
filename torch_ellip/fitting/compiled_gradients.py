"""Gradients of the problems that a kernel solved, with no graph through their samples.

The kernel differentiates in the data and in each sample's weight. Autograd carries the latter on
to n, the family's parameters and ``sample_weight``, and supplies the weights' slopes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_numpy, empty, load, split_batch
from ..errors import ConvergenceError
from ..families.base import SMALLEST_FORM
from ..families.student import LOG_TAILS
from ..kernels import fits as kernels
from ..linalg.basics import field_view
from ..linalg.factor import nudge_adjoint
from ..linalg.first_order import first_order
from ..linalg.threads import team
from ..solver.implicit import UNSOLVED_ADJOINT
from ..solver.loop import take
from .batch import Batch
from .compiled import LOCATES, columns_of
from .solution import Solution, Values, output_weights, unknown_names

# A Newton step longer than this, in the likelihood, shows an estimated ν to rest on a bound.
_AT_REST = 1e-3


def applies(batch: Batch) -> bool:
    weights, names = batch.rows.sample_weight, unknown_names(batch)
    # A kernel hides the samples of weight 0, which still have a derivative in that weight.
    hides = weights is not None and weights.requires_grad and not weights.all()
    return not hides and (not names or (names == ("nu",) and batch.rows.shrinkage is None))


class _Weighing(NamedTuple):
    """What the equations take from the family. ``tail`` is the coordinate of an estimated ν."""

    family: Any
    location: str
    share: Tensor | float
    n: Any
    d: Any
    tail: Tensor | None

    def at(self, tail: Tensor | None) -> Any:
        return self.family if tail is None else self.family.at_coordinates([tail], self.d)

    def factors(self, forms: Tensor, tail: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Each sample's factor in the scatter's equation, and in the location's."""
        q, family = forms.clamp_min(SMALLEST_FORM), self.at(tail)
        weights = family.weight(q, self.d) * (self.share / self.n)
        if self.location != "joint":
            return weights, torch.ones_like(q) * self.share if self.location == "mean" else None
        pulls = family.location_weight(q, self.d)
        return weights, weights if pulls is None else pulls * self.share

    def score(self, forms: Tensor, tail: Tensor) -> Tensor:
        """2/n times the slope of the mean log-likelihood in ``tail``, which must be a leaf."""
        family, d = self.at(tail), self.d * torch.ones_like(tail)
        fit = (family.log_h(forms, d) * self.share).sum(-1, keepdim=True)
        likelihood = (fit - family.law(d).log_normalizer()).sum()
        return torch.autograd.grad(likelihood, tail, create_graph=True)[0] * (2 / self.n)

    @property
    def is_tracked(self) -> bool:
        parts = (self.share, self.n, *self.family.parameters().values())
        return any(getattr(part, "requires_grad", False) for part in parts)


def _slope(values: Tensor | None, leaf: Tensor) -> Tensor | None:
    if values is None or not values.requires_grad:
        return None
    ones = values.new_ones(()).expand_as(values)
    return torch.autograd.grad(values, leaf, ones, retain_graph=True, allow_unused=True)[0]


@torch.enable_grad()
def _linearized(weighing: _Weighing, forms: Tensor, cotangent: Any) -> tuple[kernels.Terms, Any]:
    """The samples' terms, and the cotangent and curvature of the ``tail``."""
    q, tail = forms.detach().requires_grad_(), weighing.tail
    each = None if tail is None else tail.expand_as(q).clone().requires_grad_()
    weights, pulls = weighing.factors(q, each)
    slopes, along, equation = _slope(weights, q), None, (0.0, 1.0)
    if tail is not None and each is not None:
        score = weighing.score(forms.detach(), leaf := tail.clone().requires_grad_())
        curvature: Any = _slope(score, leaf)
        decrement = score.square() * (weighing.n / 2) / curvature.abs()
        free = (tail > LOG_TAILS.lower) & (decrement < _AT_REST**2)
        along = _slope(weights * free, each)
        equation = free * (0.0 if cotangent is None else cotangent), curvature.where(free, -1)
    terms = forms, weights, slopes, pulls, slopes if pulls is weights else _slope(pulls, q), along
    return kernels.Terms(*map(as_numpy, terms)), equation


class _Solved(torch.autograd.Function):
    """From the data, the centre, ρ, the two factors and the score, to the root's values."""

    @staticmethod
    def forward(ctx: Any, values: Any, weighing: _Weighing, tolerance: float, *inputs: Any) -> Any:
        ctx.weighing, ctx.tolerance = weighing, tolerance
        ctx.set_materialize_grads(False)
        ctx.amount = inputs[2] if isinstance(inputs[2], float) else None
        tensors = (x if isinstance(x, Tensor) else None for x in inputs)
        ctx.save_for_backward(values.location, values.whitener, values.forms, *tensors)
        # The caller may write to the location, which is returned as it is.
        location, tail = (x if x is None else x.clone() for x in (values.location, weighing.tail))
        aliases = (x.detach() for x in (values.scatter, values.whitener, values.forms))
        return location, tail, *aliases

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        with torch.no_grad():
            found = _solve_adjoint(ctx, saved, wanted, *gradients)
        source = saved[3 + wanted.index(True)]
        return (
            None,
            None,
            None,
            *(first_order(x, source) if w else None for x, w in zip(found, wanted)),
        )


def _solve_adjoint(ctx: Any, saved: Any, wanted: tuple[bool, ...], *cotangents: Any) -> Any:
    location, tail, scatter, whitener, forms = cotangents
    root_location, root_whitener, root_forms, data, _, amount, *_ = saved
    weighing, amount = ctx.weighing, ctx.amount if amount is None else amount
    if whitener is not None:
        through = root_whitener.mH @ nudge_adjoint(root_whitener, whitener) @ root_whitener
        scatter = through if scatter is None else scatter + through
    gradient: Any = empty(data.shape, data.dtype, data.device) if any(wanted[:2]) else None
    factors = [
        empty(root_forms.shape, torch.float64, data.device) if w else None for w in wanted[3:5]
    ]
    share = weighing.share if isinstance(weighing.share, Tensor) else None
    terms, equation = _linearized(weighing, root_forms, tail)
    parameters = columns_of((0.0 if amount is None else amount, *equation), len(data))
    inputs = kernels.Inputs(*map(as_numpy, (data, share, parameters, root_location, root_whitener)))
    given = kernels.Cotangents(*map(as_numpy, (scatter, location, forms)))
    results = kernels.Gradients(*map(as_numpy, (gradient, *factors)))
    model = weighing.family.fixes_scale, LOCATES[weighing.location], amount is not None
    report = kernels.fit_gradient(inputs, terms, given, results, *model, ctx.tolerance, team())
    if report[:, 0].any():
        raise ConvergenceError(UNSOLVED_ADJOINT)
    columns = torch.from_numpy(report)
    for_centre = -gradient.sum(1, dtype=root_location.dtype) if wanted[1] else None
    for_amount = columns[:, 1:2].sum_to_size(amount.shape) if wanted[2] else None
    return gradient, for_centre, for_amount, *factors, columns[:, 2:] if wanted[5] else None


def tracked_values(batch: Batch, index: Tensor | None, solution: Solution, tolerance: float) -> Any:
    """The values at ``index``, or a lean batch's whitener, with their gradients."""
    own: Any = batch.rows, solution.values, solution.state
    rows, values, state = own if index is None else take(own, index)
    dims = 1 + batch.request.kind.event_dims
    (data,) = split_batch(batch.data, batch.shape, dims, batch.size, index)
    data = data.to(batch.dtype) if isinstance(data, Tensor) else load(data, batch.dtype, batch.home)
    # Autograd cannot see a write to a NumPy array, nor save a tensor made in inference mode.
    data = data.clone() if data.is_inference() or batch.data is not batch.request.data else data
    given, family = rows.sample_weight, batch.family_with(rows.parameters)
    share = 1 / batch.counts[0] if given is None else given / given.sum(-1, keepdim=True)
    tail = None if state.coordinates is None else state.coordinates[:, 1:]
    weighing = _Weighing(family, batch.location, share, rows.n, batch.c * batch.p * rows.n, tail)
    factors, score = (None, None), None
    if weighing.is_tracked:
        factors = weighing.factors(values.forms, tail)  # type: ignore[assignment]
        score = (
            None if tail is None else weighing.score(values.forms, tail.clone().requires_grad_())
        )
    centre = None if rows.centre is None else field_view(rows.centre.squeeze(-1), batch.c == 2)
    inputs = data, centre, rows.shrinkage, *factors, score
    location, tail, scatter, whitener, forms = _Solved.apply(values, weighing, tolerance, *inputs)
    if batch.settings.lean:
        return whitener
    family = weighing.at(tail)
    weights = output_weights(family, forms, weighing.d, None if given is None else given == 0)
    unknowns = () if tail is None else (family.nu.squeeze(-1),)
    return Values(
        scatter, weights, location if centre is None else centre, unknowns, whitener, forms
    )
