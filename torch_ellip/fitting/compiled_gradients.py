"""Gradients of the problems that a kernel solved, with no graph through their samples.

The kernel differentiates in the data and in each sample's weight. Autograd carries the latter on
to n, the family's parameters and ``sample_weight``, and supplies the weights' slopes.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import NUMPY_DTYPES, load, split_batch
from ..errors import ConvergenceError
from ..families import Family
from ..families.base import SMALLEST_FORM
from ..kernels import fits as kernels
from ..linalg.basics import field_view
from ..linalg.factor import nudge_adjoint
from ..linalg.first_order import first_order
from ..linalg.threads import team
from ..solver.implicit import UNSOLVED_ADJOINT
from ..solver.loop import take
from .batch import Batch
from .compiled import array
from .solution import Values, output_weights, unknown_names


def applies(batch: Batch) -> bool:
    weights = batch.rows.sample_weight
    # A kernel hides the samples of weight 0, which still have a derivative in that weight.
    hides = weights is not None and weights.requires_grad and not weights.all()
    return batch.rows.shrinkage is None and not unknown_names(batch) and not hides


class _Weighing(NamedTuple):
    """Each sample's factor in the scatter's equation and in the location's, from its q."""

    family: Family
    location: str
    share: Tensor | float
    n: Any
    d: Any

    def __call__(self, forms: Tensor) -> tuple[Tensor, Tensor | None]:
        q = forms.clamp_min(SMALLEST_FORM)
        weights = self.family.weight(q, self.d) * (self.share / self.n)
        if self.location != "joint":
            return weights, torch.ones_like(q) * self.share if self.location == "mean" else None
        pulls = self.family.location_weight(q, self.d)
        return weights, weights if pulls is None else pulls * self.share

    @property
    def is_tracked(self) -> bool:
        parts = (self.share, self.n, *self.family.parameters().values())
        return any(getattr(part, "requires_grad", False) for part in parts)

    @torch.enable_grad()
    def with_slopes(self, forms: Tensor) -> list[Tensor | None]:
        """The weights, their slopes in q, the pulls, and theirs."""
        leaf, found = forms.detach().requires_grad_(), []
        for factor in self(leaf):
            slope = None
            if factor is not None and factor.requires_grad:
                ones = factor.new_ones(()).expand_as(factor)
                (slope,) = torch.autograd.grad(factor, leaf, ones, True, allow_unused=True)
            found += [factor, slope]
        return found


class _Solved(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        data: Tensor,
        centre: Tensor | None,
        weights: Tensor | None,
        pulls: Tensor | None,
        values: Values,
        weighing: _Weighing,
        tolerance: float,
    ) -> Any:
        ctx.weighing, ctx.tolerance = weighing, tolerance
        ctx.set_materialize_grads(False)
        roots = values.location, values.whitener, values.forms
        ctx.save_for_backward(*roots, data, centre, weights, pulls)
        # The caller may write to the location, which is returned as it is.
        location = None if values.location is None else values.location.clone()
        assert roots[1] is not None and roots[2] is not None
        return values.scatter.detach(), location, roots[1].detach(), roots[2].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        with torch.no_grad():
            found = _solve_adjoint(ctx, saved[:4], *gradients)
        source = saved[3 + ctx.needs_input_grad.index(True)]
        return *(x if x is None else first_order(x, source) for x in found), None, None, None


def _solve_adjoint(ctx: Any, saved: Any, *cotangents: Any) -> Any:
    scatter, location, whitener, forms = cotangents
    root_location, root_whitener, root_forms, data = saved
    weighing, wanted = ctx.weighing, ctx.needs_input_grad
    if whitener is not None:
        through = root_whitener.mH @ nudge_adjoint(root_whitener, whitener) @ root_whitener
        scatter = through if scatter is None else scatter + through
    # NumPy asks for huge pages, which are several times faster to fault in.
    gradient = np.empty(data.shape, NUMPY_DTYPES[data.dtype]) if any(wanted[:2]) else None
    factors = [np.empty(root_forms.shape) if flag else None for flag in wanted[2:4]]
    share = weighing.share if isinstance(weighing.share, Tensor) else None
    inputs = kernels.Inputs(*map(array, (data, share, None, root_location, root_whitener)))
    terms = kernels.Terms(*map(array, (root_forms, *weighing.with_slopes(root_forms))))
    given = kernels.Cotangents(*map(array, (scatter, location, forms)))
    results = kernels.Gradients(gradient, *factors)
    fixes_scale = weighing.family.fixes_scale
    if not kernels.fit_gradient(inputs, terms, given, results, fixes_scale, ctx.tolerance, team()):
        raise ConvergenceError(UNSOLVED_ADJOINT)
    for_data, *for_factors = (x if x is None else torch.from_numpy(x) for x in results)
    for_centre = None
    if wanted[1] and for_data is not None:
        for_centre = -for_data.sum(1, dtype=root_location.dtype)
    return for_data if wanted[0] else None, for_centre, *for_factors


def tracked_values(batch: Batch, index: Tensor | None, values: Values, tolerance: float) -> Any:
    """The ``values`` at ``index``, or a lean batch's whitener, with their gradients."""
    rows, values = (batch.rows, values) if index is None else take((batch.rows, values), index)
    dims = 1 + batch.request.kind.event_dims
    (data,) = split_batch(batch.data, batch.shape, dims, batch.size, index)
    data = data.to(batch.dtype) if isinstance(data, Tensor) else load(data, batch.dtype, batch.home)
    data = data.clone() if data.is_inference() else data
    given, family = rows.sample_weight, batch.family_with(rows.parameters)
    share = 1 / batch.counts[0] if given is None else given / given.sum(-1, keepdim=True)
    assert rows.n is not None and values.forms is not None
    weighing = _Weighing(family, batch.location, share, rows.n, batch.c * batch.p * rows.n)
    factors = weighing(values.forms) if weighing.is_tracked else (None, None)
    centre = None if rows.centre is None else field_view(rows.centre.squeeze(-1), batch.c == 2)
    found = _Solved.apply(data, centre, *factors, values, weighing, tolerance)
    scatter, location, whitener, forms = found
    if batch.settings.lean:
        return whitener
    weights = output_weights(family, forms, weighing.d, None if given is None else given == 0)
    return Values(scatter, weights, location if centre is None else centre, (), whitener, forms)
