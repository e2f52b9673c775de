"""Fits for use inside a network, where a singular batch must give a finite answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import require_memory
from ..families import DensityGenerator, Family, Gaussian
from ..linalg.basics import hermitian, identity_like, shrink, trace
from ..linalg.factor import unwhiten
from ..solver.collective import Ranks
from .elliptical import EllipticalJob
from .problem import Settings
from .results import EllipticalFit
from .wishart import WishartJob


def _least_shrinkage(failed: Tensor, shrinkage: Any, like: Tensor) -> Any:
    """Just enough to lift a failed problem's null space clear of rounding."""
    if isinstance(shrinkage, str):
        return shrinkage
    least = max(32 * like.shape[-1] * torch.finfo(like.dtype).eps, 1e-8)
    return (failed.double() * least).clamp_min(shrinkage)


def _retried(
    fit: Callable[[str, Any], dict[str, Any]], shrinkage: Any, like: Tensor
) -> dict[str, Any]:
    first = fit("mask", shrinkage)
    if first["converged"].all():
        return first
    return fit("raise", _least_shrinkage(~first["converged"], shrinkage, like))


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
    weights: Tensor | None = None,
    shrinkage: Any = 0.0,
    process_group: Any = None,
) -> Center:
    """The centre of each set ``(..., K, p, p)``. Zero matrices take no part."""
    present, empty = trace(matrices.detach()) != 0, None
    if process_group is not None or not (present.numel() and present.all()):
        if (flags := Ranks(process_group).sum(present.sum(-1)) == 0).any():
            matrices = matrices + flags[..., None, None, None] * identity_like(matrices)
            present, empty = present | flags.unsqueeze(-1), flags
        weights = present if weights is None else weights * present

    def fit(on_failure: str, amount: Any) -> dict[str, Any]:
        settings = Settings(
            on_failure=on_failure, process_group=process_group, trusted=True, lean=True
        )
        return _CenterJob(n, family, settings).run(matrices, weights, amount, None)

    fields = _retried(fit, shrinkage, matrices)
    return Center(fields["scatter"] * n, fields["whitener"] * n**-0.5, empty)


def pooled_center(
    matrices: Tensor, n: float, family: DensityGenerator, weights: Tensor | None, shrinkage: Any
) -> Tensor:
    """The differentiable ``robust_center``, which is 0 for a set that is all zero."""
    _, whitener, empty = robust_center(matrices, n, family, weights, shrinkage)
    center = unwhiten(whitener).to(matrices.dtype)
    return center if empty is None else center.masked_fill(empty[..., None, None], 0)


def signal_covariance(signals: Tensor, family: Family, location: Any, shrinkage: Any) -> Tensor:
    """The scatter, in the data's units, of ``(..., channels, times)``. A flat signal gives 0."""
    p = signals.shape[-2]
    size = signals.shape[:-2].numel() * p * p * signals.element_size()
    remedy = f"Is p = {p:,} meant? The axes are (..., channels, times)."
    require_memory(size, signals.device, "The result", remedy)
    plain = type(family) is Gaussian and not isinstance(shrinkage, str)
    if plain and location in ("joint", "mean", 0):
        centred = signals if location == 0 else signals - signals.mean(-1, keepdim=True)
        covariance = hermitian(centred @ centred.mH) / signals.shape[-1]
        if isinstance(shrinkage, Tensor):
            return shrink(covariance, shrinkage)
        return (
            shrink(covariance, trace(covariance).new_full((), shrinkage))
            if shrinkage
            else covariance
        )

    samples = signals.mT
    flat = (samples == (0 if location == 0 else samples[..., :1, :])).flatten(-2).all(-1)
    if flat.any():
        ramp = torch.arange(samples.shape[-2:].numel(), device=samples.device).view(
            samples.shape[-2:]
        )
        samples = samples + flat[..., None, None] * ramp.square().sin()

    def fit(on_failure: str, amount: Any) -> dict[str, Any]:
        job = EllipticalJob(family, location, Settings(on_failure=on_failure, trusted=True))
        job.name = "input"
        return job.run(samples, None, amount, None)

    scatter = EllipticalFit(**_retried(fit, shrinkage, samples)).scaled_scatter()
    return scatter.masked_fill(flat[..., None, None], 0)
