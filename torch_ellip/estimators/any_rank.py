"""Fits for use inside a network, where singular input must give a finite answer.

A problem that fails is fitted again with just enough shrinkage to lift its null space clear of
rounding. Its channels are first brought to one scale, or that shrinkage would swamp the small ones.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_weights, require_memory
from ..errors import InputError, first
from ..families import DensityGenerator, Family, Gaussian
from ..linalg.basics import (
    diagonal,
    exactly_centred,
    hermitian,
    identity_like,
    real_product,
    shrink,
    trace,
)
from ..linalg.factor import unwhiten
from ..solver.collective import Ranks
from ..solver.failures import Status
from .compound import CompoundJob
from .elliptical import EllipticalJob
from .problem import Settings
from .results import EllipticalFit
from .wishart import WishartJob

# Matrices that passed through half precision are indefinite by more than their dtype's rounding.
_ESCALATION = (1.0, 1e2, 1e3, 1e4, 1e7)
# No robust variance is this many times the sample's, unless the estimate has degenerated.
_LARGEST_INFLATION = 30.0


def _least_shrinkage(failed: Tensor, shrinkage: Any, like: Tensor, factor: float = 1.0) -> Any:
    if isinstance(shrinkage, str):
        return shrinkage
    least = max(32 * like.shape[-1] * torch.finfo(like.dtype).eps, 1e-8)
    return (failed.double() * min(factor * least, 0.5)).clamp_min(shrinkage)


def _channel_scales(variances: Tensor, failed: Tensor, shrinkage: Any) -> Tensor:
    """1 where the fit succeeded or the user chose a shrinkage, whose target must not change."""
    chosen = True if isinstance(shrinkage, str) else shrinkage > 0
    usable = variances.isfinite() & (variances > 0)
    least = variances.masked_fill(~usable, torch.inf).amin(-1, keepdim=True).nan_to_num(posinf=1)
    scales = torch.where(usable, variances, least).sqrt()
    return scales.masked_fill((~failed | chosen).unsqueeze(-1), 1)


def _outer(scales: Tensor) -> Tensor:
    return scales.unsqueeze(-1) * scales.unsqueeze(-2)


class _CenterJob(WishartJob):
    name = "input"

    def event_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("scatter", "whitener"), (self.p, self.p))


class Center(NamedTuple):
    """The robust centre of sample covariances, at their scale.

    ``whitener`` is in double precision and carries the gradient; ``value`` has none. ``empty``
    flags the sets that are all zero, whose centre means nothing, and is None if there are none.
    """

    value: Tensor
    whitener: Tensor
    empty: Tensor | None


def robust_center(
    matrices: Tensor,
    n: float,
    family: DensityGenerator,
    weights: Any = None,
    shrinkage: Any = 0.0,
    process_group: Any = None,
) -> Center:
    """The centre of each set ``(..., K, p, p)``. Zero matrices take no part."""
    present, empty, ranks = trace(matrices.detach()) != 0, None, Ranks(process_group)
    if process_group is not None or not (present.numel() and present.all()):
        if (flags := ranks.sum(present.sum(-1)) == 0).any():
            matrices = matrices + flags[..., None, None, None] * identity_like(matrices)
            present, empty = present | flags.unsqueeze(-1), flags
        if weights is not None:
            weights = as_weights(weights, "weights", present.shape[-1], present.device)
        weights = present if weights is None else weights * present

    def fit(data: Tensor, on_failure: str, amount: Any) -> dict[str, Any]:
        settings = Settings(
            on_failure=on_failure, process_group=process_group, trusted=True, lean=True
        )
        return _CenterJob(n, family, settings).run(data, weights, amount, None)

    fields = fit(matrices, "mask", shrinkage)
    if fields["converged"].all():
        return Center(fields["scatter"] * n, fields["whitener"] * n**-0.5, empty)

    failed, fixed = ~fields["converged"], matrices.detach()
    shapes = ranks.sum((diagonal(fixed) / trace(fixed).unsqueeze(-1)).nan_to_num(0, 0, 0).sum(-2))
    scales = _channel_scales(shapes / shapes.sum(-1, keepdim=True), failed, shrinkage)
    standard, amount = matrices / _outer(scales).unsqueeze(-3), shrinkage
    for factor in _ESCALATION:
        amount = _least_shrinkage(failed, amount, matrices, factor)
        fields = fit(standard, "raise" if factor == _ESCALATION[-1] else "mask", amount)
        if not (failed := ~fields["converged"]).any():
            break
    whitener = fields["whitener"] / scales.unsqueeze(-2)
    return Center(fields["scatter"] * _outer(scales) * n, whitener * n**-0.5, empty)


def pooled_center(
    matrices: Tensor, n: float, family: DensityGenerator, weights: Any, shrinkage: Any
) -> Tensor:
    """The differentiable ``robust_center``, which is 0 for a set that is all zero."""
    _, whitener, empty = robust_center(matrices, n, family, weights, shrinkage)
    center = unwhiten(whitener).to(matrices.dtype)
    return center if empty is None else center.masked_fill(empty[..., None, None], 0)


def _robust_scatter(
    samples: Tensor, family: Family | None, location: Any, shrinkage: Any, name: str
) -> Tensor:
    def fit(data: Tensor, on_failure: str, amount: Any) -> EllipticalFit:
        settings = Settings(on_failure=on_failure, trusted=True)
        job = EllipticalJob(family, location, settings) if family else CompoundJob("auto", settings)
        job.name = name
        return job.fit(data, None, amount)

    found = fit(samples, "mask", shrinkage)
    if found.converged.all():
        return found.scaled_scatter()

    failed, fixed = ~found.converged, samples.detach()
    centred = fixed if location == 0 else exactly_centred(fixed, -2)
    variances = real_product(centred, centred).mean(-2)
    scales = _channel_scales(variances, failed, shrinkage)
    again = fit(
        samples / scales.unsqueeze(-2), "raise", _least_shrinkage(failed, shrinkage, samples)
    )
    scatter = again.scaled_scatter() * _outer(scales)
    inflated = trace(scatter.detach()) > _LARGEST_INFLATION * variances.sum(-1)
    inflated &= failed & (found.status <= Status.DEGENERATE)
    if not again.family.fixes_scale and inflated.any():
        raise InputError(
            f"The estimate for {first(name, inflated)} degenerates: {samples.shape[-2]} times are "
            f"too few for {samples.shape[-1]} channels with this family. Pass shrinkage."
        )
    return scatter


def signal_covariance(
    signals: Tensor, family: Family | None, location: Any, shrinkage: Any, name: str = "input"
) -> Tensor:
    """The scatter, in the data's units, of ``(..., channels, times)``. A flat signal gives 0.

    No family stands for the compound Gaussian.
    """
    p = signals.shape[-2]
    size = signals.shape[:-2].numel() * p * p * signals.element_size()
    remedy = f"Is p = {p:,} meant? The axes are (..., channels, times)."
    require_memory(size, signals.device, "The result", remedy)
    if type(family) is Gaussian and not isinstance(shrinkage, str):
        centred = signals if location == 0 else exactly_centred(signals, -1)
        covariance = hermitian(centred @ centred.mH) / signals.shape[-1]
        if isinstance(shrinkage, Tensor):
            return shrink(covariance, shrinkage)
        if shrinkage:
            return shrink(covariance, trace(covariance).new_full((), shrinkage))
        return covariance

    samples = signals.mT
    flat = (samples == (0 if location == 0 else samples[..., :1, :])).flatten(-2).all(-1)
    if flat.any():
        ramp = torch.arange(samples.shape[-2:].numel(), device=samples.device)
        samples = samples + flat[..., None, None] * ramp.view(samples.shape[-2:]).square().sin()
    scatter = _robust_scatter(samples, family, location, shrinkage, name)
    return scatter.masked_fill(flat[..., None, None], 0)
