"""The estimating equations, in the coordinates that the current estimate whitens."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import DensityGenerator, Family, Tyler
from ..linalg.basics import diagonal, factor_logdet, identity_like
from .problem import SMALLEST_FORM, Problem
from .samples import Frame, View
from .vector_samples import VectorView, in_data_units

_SPACING = 0.01
_LONGEST_SCALE_STEP = 5.0


@functools.cache
def _stencil(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        steps = torch.linspace(-_SPACING, _SPACING, 3, dtype=torch.float64, device=device)
        return steps.exp().view(3, 1, 1)


def scale_step(
    family: Family, mean: Callable[..., Tensor], q: Tensor, d: Tensor
) -> tuple[Tensor, Tensor]:
    """The δ for which q·exp(δ) nearly solves mean(q·u(q)) = d, and that mean's slope in log q.

    A plain iteration corrects the scale only at the rate 1 − J. This fits a + b·exp(λδ) through
    three points, which is exact for Kotz and nearly so for Student.
    """
    stencil = _stencil(q.device)

    def moments(part: Tensor) -> Tensor:
        trials = part * stencil
        return trials * family.weight(trials, d)

    means = mean(q, moments) / d
    gap = torch.nn.functional.hardshrink(1 - means[1], 2e-15)
    down, up = means.diff(dim=0).clamp_min_(1e-14).unbind()
    linear, ratio = gap / up, up / down
    curved = (ratio - 1).mul_(linear).log1p_().div_(ratio.log())
    step = torch.where(curved.isfinite(), curved, linear).mul_(_SPACING)
    # NaN is an overflow, so q is too large.
    step = step.nan_to_num_(-_LONGEST_SCALE_STEP).clamp_(-_LONGEST_SCALE_STEP, _LONGEST_SCALE_STEP)
    return step, (down + up).div_(2 * _SPACING)


def mean_log(problem: Problem, q: Tensor) -> Tensor:
    return problem.samples.mean(q, lambda part: part.masked_fill(part <= SMALLEST_FORM, 1).log())


def rough_scale_step(problem: Problem, q: Tensor, d: Tensor) -> Tensor:
    """A δ that brings q from any units near its law, or 0 if it is near already."""
    family = problem.family
    step = family.typical(d).log() - mean_log(problem, q)
    if family.closed_form or not isinstance(family, DensityGenerator):
        return torch.nn.functional.hardshrink(step, 2)

    # A user's likelihood may have several peaks in the scale, or a bounded support.
    def likelihood(steps: Tensor) -> Tensor:
        def terms(part: Tensor) -> Tensor:
            values = family.log_h((part * steps.exp()).clamp_min(SMALLEST_FORM), d)
            return values.masked_fill(part <= SMALLEST_FORM, 0)

        return (problem.samples.mean(q, terms) + d / 2 * steps).nan_to_num(-torch.inf)

    offsets = torch.linspace(-4, 4, 65, dtype=q.dtype, device=q.device).view(-1, 1, 1)
    steps = torch.cat([torch.zeros_like(step)[None], step + offsets])
    best = torch.cat([likelihood(some) for some in steps.split(11)]).argmax(0, keepdim=True)
    return steps.gather(0, best)[0]


def determinant_step(whitener: Tensor) -> Tensor:
    """The δ that gives the scatter determinant 1."""
    return factor_logdet(whitener).unsqueeze(-1) / -whitener.shape[-1]


class Balance(NamedTuple):
    """What a plain fixed-point step would change. Both parts vanish at a solution."""

    shape: Tensor
    shift: Tensor | None = None
    # The inverse of the length against which the shift is judged.
    sharpness: Tensor | None = None
    # Where the shift goes to one sample, so that it must be taken as it is.
    landing: Tensor | None = None


def balance(
    problem: Problem, frame: Frame, view: View, q: Tensor, d: Tensor, pinned: Tensor | None
) -> Balance:
    """``q`` may be rescaled from ``view``'s: the shape does not depend on the frame's scale."""
    weights = problem.family.weight(q, d)
    location = Balance(weights)
    if isinstance(view, VectorView) and pinned is not None:
        weights, location = _spatial_median(problem, frame, view, q, d, weights, pinned)
    elif isinstance(view, VectorView) and problem.free_location:
        location = _weighted_mean(problem, view, q, d, weights)
    scatter = problem.scatter(frame, view, weights)
    mean = diagonal(scatter).mean(-1, keepdim=True).unsqueeze(-1)
    return location._replace(shape=scatter / mean - identity_like(scatter))


def needs_median(problem: Problem) -> bool:
    return problem.free_location and isinstance(problem.family, Tyler)


def _weighted_mean(
    problem: Problem, view: VectorView, q: Tensor, d: Tensor, weights: Tensor
) -> Balance:
    samples = problem.samples
    own = problem.family.location_weight(q, d)
    pulls = (weights if own is None else own) * samples.share
    # Kotz weights can be negative; any positive divisor leaves the root where it is.
    sizes = pulls.abs()
    mass = samples.ranks.sum(sizes.sum(-1, keepdim=True))
    landing = -samples.least(-sizes.detach()) > 0.9 * mass
    sharpness = torch.ones_like(mass) if problem.family.fixes_scale else mass.detach().sqrt()
    return Balance(weights, view.pull(pulls) / mass.unsqueeze(-1), sharpness, landing)


def _spatial_median(
    problem: Problem,
    frame: Frame,
    view: VectorView,
    q: Tensor,
    d: Tensor,
    weights: Tensor,
    pinned: Tensor,
) -> tuple[Tensor, Balance]:
    """Weiszfeld's step, with the nearest sample treated exactly.

    Tyler's joint location is often one of the samples, where its weight is infinite. Minimizing
    that sample's distance plus the others' quadratic bound lands on it, or leaves it, at once.
    """
    samples = problem.samples

    def form(shift: Tensor) -> Tensor:
        value = shift.square().sum(-2)
        if problem.shrinkage is not None:
            traces = in_data_units(frame.whitener, shift).square().sum(-2)
            value = problem.shrunk_forms(frame.whitener, value, traces)
        return (samples.c * value).clamp_min(SMALLEST_FORM)

    least = samples.least(q.detach())
    near = q <= least * (1 + 1e-9)
    near_share = near.to(q.dtype) * samples.share
    mass = samples.ranks.sum(near_share.sum(-1, keepdim=True))
    nearest = view.pull(near_share) / mass.unsqueeze(-1)
    # Distinct samples at equal distances are not one point.
    coincide = form(nearest) >= least * (1 - 1e-6)
    near, mass = near & coincide, mass * coincide

    pulls = (q.rsqrt() * samples.share).masked_fill(near, 0)
    stiffness = samples.ranks.sum(pulls.sum(-1, keepdim=True))
    onward = view.pull(pulls) / stiffness.unsqueeze(-1) - nearest
    # Above 1, the sample holds the location against the pull of all the others.
    hold = mass / (stiffness * form(onward).sqrt())
    # Stopping just short keeps the sample's direction, and so the scatter, continuous.
    fraction = (1 - hold).clamp_min(1e-9).masked_fill(pinned, 0)
    presence = hold.clamp_min(1).pow(-2).masked_fill(pinned, 0)
    shift = nearest + onward * fraction.unsqueeze(-1)
    sharpness = stiffness.detach() * math.sqrt(samples.c * samples.c * samples.p)
    location = Balance(weights, shift, sharpness, pinned | (hold >= 1))
    return torch.where(near, weights * presence, weights), location
