"""The estimating equations, in the coordinates that the current estimate whitens.

The step, the stopping rule, the implicit gradient and the mixture all take them from here.
"""

import functools
import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..families.base import SMALLEST_FORM
from ..linalg.basics import factor_logdet
from .problem import Problem
from .samples import View
from .samples.vectors import VectorView

# Forms within this factor of the least count as the nearest sample too.
AS_NEAR = 1 + 1e-9
_SPACING = 0.01
_LONGEST_SCALE_STEP = 5.0
_SCALE_STEPS = 5


@functools.cache
def _stencil(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        steps = torch.linspace(-_SPACING, _SPACING, 3, dtype=torch.float64, device=device)
        return steps.exp().view(3, 1, 1)


def scale_balance(problem: Problem, q: Tensor, stretches: Tensor | float = 1.0) -> Tensor:
    """mean(q·u(q))/d for each stretch of the forms. It is 1 at a solution's scale."""
    family, d = problem.family, problem.d

    def influence(part: Tensor) -> Tensor:
        stretched = part * stretches
        return stretched * family.weight(stretched, d)

    return problem.samples.mean(q, influence) / d


def scale_step(problem: Problem, q: Tensor) -> tuple[Tensor, Tensor]:
    """The δ for which q·exp(δ) nearly balances the scale, and that balance's slope in δ.

    A plain iteration corrects the scale only at the rate 1 − J. This fits a + b·exp(λδ) through
    three points, which is exact for Kotz and nearly so for Student.
    """
    means = scale_balance(problem, q.clamp_min(SMALLEST_FORM), _stencil(q.device))
    gap = torch.nn.functional.hardshrink(1 - means[1], 2e-15)
    down, up = means.diff(dim=0).clamp_min_(1e-14).unbind()
    linear, ratio = gap / up, up / down
    curved = (ratio - 1).mul_(linear).log1p_().div_(ratio.log())
    step = torch.where(curved.isfinite(), curved, linear).mul_(_SPACING)
    # NaN is an overflow, so q is too large.
    step = step.nan_to_num_(-_LONGEST_SCALE_STEP).clamp_(-_LONGEST_SCALE_STEP, _LONGEST_SCALE_STEP)
    return step, (down + up).div_(2 * _SPACING)


def rough_scale_step(problem: Problem, q: Tensor) -> Tensor:
    """A δ that brings q from any units near its law, or 0 if it is near already."""
    family, samples, d = problem.family, problem.samples, problem.d
    return family.rough_scale(family.typical(d).log() - samples.mean_log(q), q, d, samples.mean)


def balanced_forms(problem: Problem, q: Tensor) -> Tensor:
    """q times the factor that balances the scale, with its gradient."""
    with torch.no_grad():
        stretch = rough_scale_step(problem, q)
        for _ in range(_SCALE_STEPS):
            step, slope = scale_step(problem, q * stretch.exp())
            stretch = stretch + step
    q = q * stretch.exp()
    return q * ((1 - scale_balance(problem, q)) / slope).clamp(-1, 1).exp()


def determinant_step(whitener: Tensor) -> Tensor:
    """The δ that gives the scatter determinant 1."""
    return factor_logdet(whitener).unsqueeze(-1) / -whitener.shape[-1]


class Balance(NamedTuple):
    """Where a plain fixed-point step leads. At a solution it is the frame's own shape and place."""

    # The whitened, weighted mean of the samples.
    scatter: Tensor
    shift: Tensor | None = None
    # The inverse of the length against which the shift is judged.
    sharpness: Tensor | None = None
    # Where the shift goes to one sample, so that it must be taken as it is.
    landing: Tensor | None = None


def balance(problem: Problem, view: View, q: Tensor, pinned: Tensor | None = None) -> Balance:
    """``q`` may be rescaled from ``view``'s: the shape does not depend on the frame's scale."""
    q = q.clamp_min(SMALLEST_FORM)
    weights = problem.family.weight(q, problem.d)
    location: tuple[Tensor, ...] = ()
    if pinned is not None:
        weights, location = _spatial_median(problem, cast(VectorView, view), q, weights, pinned)
    elif problem.free_location:
        location = _weighted_mean(problem, cast(VectorView, view), q, weights)
    return Balance(view.scatter(weights * problem.samples.share), *location)


def _weighted_mean(
    problem: Problem, view: VectorView, q: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    samples = problem.samples
    own = problem.family.location_weight(q, problem.d)
    pulls = (weights if own is None else own) * samples.share
    # Kotz weights can be negative; any positive divisor leaves the root where it is.
    sizes = pulls.abs()
    mass = samples.ranks.sum(sizes.sum(-1, keepdim=True))
    landing = -samples.least(-sizes.detach()) > 0.9 * mass
    sharpness = torch.ones_like(mass) if problem.family.fixes_scale else mass.detach().sqrt()
    return view.pull(pulls) / mass.unsqueeze(-1), sharpness, landing


def _spatial_median(
    problem: Problem, view: VectorView, q: Tensor, weights: Tensor, pinned: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Weiszfeld's step, with the nearest sample treated exactly.

    Tyler's joint location is often one of the samples, where its weight is infinite. Minimizing
    that sample's distance plus the others' quadratic bound lands on it, or leaves it, at once.
    """
    samples = problem.samples

    def form(shift: Tensor) -> Tensor:
        return view.form_of(shift).clamp_min(SMALLEST_FORM)

    least = samples.least(q.detach())
    near = q <= least * AS_NEAR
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
    location = shift, sharpness, pinned | (hold >= 1)
    return torch.where(near, weights * presence, weights), location
