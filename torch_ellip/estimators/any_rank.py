"""Fits for use inside a network, where a singular batch must give a finite answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arrays import require_memory
from ..families import DensityGenerator, Family, Gaussian
from ..families.base import Parameter
from ..linalg.basics import hermitian, identity_like, shrink, trace
from ..solver.collective import Ranks
from .elliptical import EllipticalJob
from .problem import Settings
from .wishart import WishartJob


def _least_shrinkage(failed: Tensor, shrinkage: Any, like: Tensor) -> Any:
    """Just enough to lift a failed problem's null space clear of rounding."""
    if isinstance(shrinkage, str):
        return shrinkage
    least = max(32 * like.shape[-1] * torch.finfo(like.dtype).eps, 1e-8)
    return (failed.double() * least).clamp_min(shrinkage)


def _retried(fit: Callable[[str, Any], Any], shrinkage: Any, like: Tensor) -> Any:
    first = fit("mask", shrinkage)
    if first.converged.all():
        return first
    return fit("raise", _least_shrinkage(~first.converged, shrinkage, like))


def robust_center(
    matrices: Tensor,
    n: Parameter,
    family: DensityGenerator,
    weights: Tensor | None = None,
    shrinkage: Any = 0.0,
    process_group: Any = None,
) -> Tensor:
    """n times the fitted centre of ``(..., K, p, p)``. Zeros take no part; all zero gives 0."""
    present = trace(matrices.detach()) != 0
    empty = Ranks(process_group).sum(present.sum(-1)) == 0
    any_empty = bool(empty.any())
    if any_empty:
        matrices = matrices + empty[..., None, None, None] * identity_like(matrices)
        present = present | empty.unsqueeze(-1)
    if process_group is not None or not present.all():
        weights = present if weights is None else weights * present

    def fit(on_failure: str, amount: Any) -> Any:
        settings = Settings(
            on_failure=on_failure, process_group=process_group, trusted=True, track_weights=False
        )
        job = WishartJob(n, family, settings)
        job.name = "input"
        return job.fit(matrices, weights, amount)

    result = _retried(fit, shrinkage, matrices)
    center = result.center * result.n[..., None, None]
    return center.masked_fill(empty[..., None, None], 0) if any_empty else center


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

    def fit(on_failure: str, amount: Any) -> Any:
        job = EllipticalJob(family, location, Settings(on_failure=on_failure, trusted=True))
        job.name = "input"
        return job.fit(samples, None, amount)

    return _retried(fit, shrinkage, samples).scaled_scatter().masked_fill(flat[..., None, None], 0)
