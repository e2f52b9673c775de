"""Joint estimation of location, textures and scatter."""

from math import inf, nan
from typing import Any, cast

import torch
from torch import Tensor

from .._arrays import device_of
from .._typing import ArrayLike, Device, Group
from ..errors import InputError, require_choice
from ..families import StudentT, Tyler
from ..families.base import Parameter
from ..families.weights import Textured
from ..fitting.arguments import as_bounded, is_auto, is_chosen
from ..fitting.batch import Batch, Request, as_batch
from ..fitting.engine import eager, fit
from ..fitting.failures import is_lost
from ..fitting.samples import VectorSamples
from ..fitting.samples.base import Population
from ..fitting.settings import Settings, arguments_of
from ..fitting.solution import Solution
from ..fitting.structures import Dense, Structure
from ..linalg.basics import factor_logdet, real_view
from ..solver.collective import Ranks
from ..solver.loop import choose
from .fields import Fields
from .held_out import reweighted_fit
from .pilots import from_pilot
from .regularization import chosen_floor, nearest_form
from .results import CompoundGaussianFit, Report
from .shrinkage import with_choices

# Without regularization the likelihood has no minimum, so ε stays this far below the nearest
# samples: too small to move a stationary point, and enough to keep a collapse finite.
_LEAST_FLOOR = {"auto": 1e-40, "cg": 1e-10, "adam": 1e-10}
# ε is chosen again, at most this often, where the nearest form has fallen by this factor.
_REFINEMENTS, _CLOSER = 3, 3.0


def _pilot(batch: Batch, tracked: bool) -> Solution:
    """The likelihood has many local minima, so it is entered from Tyler's joint estimate."""
    settings = batch.settings.for_pilot()._replace(max_iter=None)
    batch = batch._replace(settings=settings, tracked=tracked).with_rows(whitener=None, origin=None)
    tyler = fit(batch)
    # With few samples Tyler's estimate may not exist, but one with lighter tails does.
    few = ((tyler.verdicts > 0)[:, None] & (batch.effective_count() <= 2 * batch.p + 4))[:, 0]
    if batch.location != "joint" or not few.any():
        return tyler
    other = fit(batch.with_family(StudentT(4.0 * batch.c * batch.p)))
    whitener, forms = other.values.whitener, other.values.forms
    assert whitener is not None and forms is not None
    # The forms at determinant 1. A problem that is lost must not send NaN into the gradient.
    whitener = choose(is_lost(other.verdicts), torch.ones_like(whitener), whitener)
    forms = forms.nan_to_num(1) * (factor_logdet(whitener) / -batch.p).exp().unsqueeze(-1)
    other = other._replace(values=other.values._replace(forms=forms), state=None)
    return choose(few, other, tyler)


def _floor(batch: Batch, pilot: Solution, given: Parameter | None) -> Tensor:
    """c·ε, ``(B, 1)``."""
    if given is None:
        return from_pilot(batch, pilot, lambda x, q: chosen_floor(x.samples, q), pilot.values.forms)
    nearest = from_pilot(batch, pilot, lambda x, q: nearest_form(x.samples, q), pilot.values.forms)
    return (_LEAST_FLOOR[batch.settings.method] * nearest).clamp_min(batch.c * given)


def _least_form(batch: Batch, forms: Tensor) -> Tensor:
    weights = batch.rows.sample_weight
    forms = forms if weights is None else forms.masked_fill(weights == 0, torch.inf)
    padded = torch.nn.functional.pad(forms, (0, 1), value=torch.inf)
    return batch.ranks.min(padded.amin(-1, keepdim=True))


@torch.no_grad()
def _nearest(batch: Batch, solution: Solution) -> Tensor:
    forms, weights = solution.values.forms, batch.rows.sample_weight
    assert forms is not None
    share = 1.0 if weights is None else weights
    return nearest_form(Population(forms.shape, batch.c, share, forms.device, batch.ranks), forms)


def _refined(batch: Batch, pilot: Solution, solution: Solution) -> tuple[Batch, Solution]:
    """With spiky textures a better location shows still nearer samples, and so a smaller ε."""
    for _ in range(_REFINEMENTS):
        closer = _CLOSER * _nearest(batch, solution) < _nearest(batch, pilot)
        if not (closer := closer & (solution.verdicts == 0).unsqueeze(-1)).any():
            break
        (floor,), found = batch.rows.parameters, solution.values
        assert isinstance(floor, Tensor) and found.whitener is not None
        assert found.location is not None
        floor = _floor(batch, solution, None).where(closer, floor)
        origin = real_view(found.location.detach()).unsqueeze(-1)
        batch = batch.with_family(Textured(floor)).with_rows(
            whitener=found.whitener.detach(), origin=origin, verdicts=solution.verdicts
        )
        # The history stays that of the first fit.
        again, pilot = fit(batch), solution
        solution = choose(closer[:, 0], again._replace(history=None), pilot)
        solution = solution._replace(history=pilot.history)
    return batch, solution


def _from_held_out_weights(batch: Batch) -> CompoundGaussianFit:
    """No sample can draw the location onto itself under these, so they need no ε."""
    fields = Fields(*reweighted_fit(batch))
    found = fields.of_vectors()
    found.update(family=Tyler(), _recipe=found["_recipe"]._replace(family=Tyler()))
    textures = found["weights"].reciprocal().nan_to_num(nan, torch.finfo(batch.dtype).tiny)
    none = torch.zeros_like(found["converged"])
    return CompoundGaussianFit(
        **found, textures=textures, regularization=fields.given(0.0), collapsed=none
    )


@eager
def compound_fit(request: Request, regularization: Any, settings: Settings) -> CompoundGaussianFit:
    """The request's family is ignored."""
    ranks = Ranks(settings.process_group)

    def checked() -> Request:
        if settings.method != "auto" and ranks.size > 1:
            raise InputError('Textures cannot be descended across ranks. Use method="auto".')
        given = None
        if not is_auto(regularization):
            given = as_bounded(regularization, "regularization", inf, device_of(request.data))
        if isinstance(request.location, str):
            require_choice("location, if not an array,", request.location, ("joint",))
        elif given is None:
            given = 0.0  # With no location to collapse, there is nothing to regularize.
        return request._replace(family=Textured(given))

    batch = as_batch(ranks.together(checked), settings._replace(exact=True))
    (given,) = batch.rows.parameters
    is_plain = is_auto(regularization) and request.structure.is_dense and batch.size
    if is_plain and is_chosen(request.shrinkage):
        return _from_held_out_weights(batch.with_family(Tyler()))
    batch = with_choices(batch.with_family(Tyler()))
    pilot = _pilot(batch, batch.tracked and given is None)
    floor, rows, first = _floor(batch, pilot, given), batch.rows, pilot.values
    assert first.whitener is not None and first.location is not None
    whitener, origin = first.whitener.detach(), real_view(first.location.detach()).unsqueeze(-1)
    batch = batch.with_family(Textured(floor)).with_rows(
        whitener=whitener if rows.whitener is None else rows.whitener,
        origin=origin if rows.origin is None and batch.location == "joint" else rows.origin,
        verdicts=pilot.verdicts,
    )
    solution = fit(batch)
    if given is None:
        batch, solution = _refined(batch, pilot, solution)
        floor = cast(Tensor, batch.rows.parameters[0])
    fields, forms, limits = Fields(batch, solution), solution.values.forms, torch.finfo(batch.dtype)
    assert forms is not None
    used = floor / batch.c if given is None else torch.zeros_like(floor) + given
    collapsed = (batch.c * used < floor) & (_least_form(batch, forms.detach()) < floor)
    found = fields.of_vectors()
    collapsed &= batch.location == "joint"
    recipe = found["_recipe"]._replace(family=Tyler(), is_compound=batch.location == "joint")
    found.update(weights=found["weights"].clamp_max(limits.max), family=Tyler(), _recipe=recipe)
    return CompoundGaussianFit(
        **found,
        textures=fields.real(((forms + floor) / (batch.c * batch.p)).clamp_min(limits.tiny)),
        regularization=fields.given(used.masked_fill(is_lost(solution.verdicts)[:, None], nan)),
        collapsed=fields.shaped(collapsed.squeeze(-1)),
    )


def fit_compound_gaussian(
    X: ArrayLike,
    regularization: Parameter | str = "auto",
    *,
    location: ArrayLike = "joint",
    sample_weight: ArrayLike | None = None,
    shrinkage: Parameter | str = 0.0,
    structure: Structure | None = None,
    init: ArrayLike | Report | None = None,
    method: str = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    keep_history: bool = False,
    progress: bool = False,
    device: Device = None,
    process_group: Group = None,
) -> CompoundGaussianFit:
    """Fit xᵢ ~ N(μ, τᵢ·Σ), det Σ = 1, by minimizing Σᵢ [p·log τᵢ + (tᵢ + ε)/τᵢ].

    Args:
        X: ``(..., n, p)``, one sample per row.
        regularization: ε, in the data's units squared. "auto" chooses it from the data, affine
            equivariantly. 0 is the published estimator, which often collapses onto one sample:
            see ``fit.collapsed``.
        location: "joint" to estimate it, or its known value. "auto" then takes ε = 0, which gives
            Tyler's scatter.
        init: a starting scatter, a (location, scatter) pair, or an earlier fit. The default is
            Tyler's joint estimate.
        method: "cg" and "adam" descend on the product manifold; "auto" eliminates the textures.

    The other arguments and the errors are those of ``fit_wishart``.

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> fit = te.fit_compound_gaussian(X)
        >>> fit.location.shape, fit.textures.shape
        (torch.Size([4]), torch.Size([500]))

    Reference:
        A. Collas and co-authors, "A Tyler-type estimator of location and scatter leveraging
        Riemannian optimization", ICASSP 2021.
    """
    settings = Settings(
        method,
        tol,
        max_iter,
        on_failure,
        keep_history,
        progress,
        device,
        process_group,
        arguments=arguments_of(fit_compound_gaussian),
    )
    request = Request(VectorSamples, "X", X, Tyler(), 1.0, location, sample_weight, shrinkage, init)
    return compound_fit(request._replace(structure=structure or Dense()), regularization, settings)
