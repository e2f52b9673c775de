"""The covariances of signals of any rank."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import require_memory
from ..errors import InputError, first
from ..families import Family, Tyler
from ..fitting.batch import Request
from ..fitting.failures import Status
from ..fitting.samples import VectorSamples
from ..fitting.settings import Settings
from ..fitting.structures import Structure
from ..linalg.basics import exactly_centred, hermitian, real_product, shrink, trace
from .any_rank import ESCALATION, channel_scales, least_shrinkage, outer
from .compound import compound_fit
from .elliptical import elliptical_fit
from .results import EllipticalFit
from .sparse_channels import (
    filler,
    on_the_scale_of,
    plain_variances,
    sparse_channels,
    weighted_covariance,
)

# No robust variance is this many times the sample's, unless the estimate has degenerated.
_LARGEST_INFLATION = 30.0
_SETTINGS = Settings(trusted=True, arguments=frozenset({"family", "shrinkage"}))


def _robust_scatter(
    samples: Tensor, family: Family | None, location: Any, shrinkage: Any, name: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The scatter, the samples' weights, and where the estimate degenerates."""

    def fit(data: Tensor, on_failure: str, amount: Any) -> EllipticalFit:
        settings = _SETTINGS._replace(on_failure=on_failure)
        request = Request(VectorSamples, name, data, family or Tyler(), 1.0, location, None, amount)
        return (
            elliptical_fit(request, settings) if family else compound_fit(request, "auto", settings)
        )

    found = fit(samples, "mask", shrinkage)
    if found.converged.all():
        return found.scaled_scatter(), found.weights, ~found.converged

    failed, fixed = ~found.converged, samples.detach()
    centred = fixed if location == 0 else exactly_centred(fixed, -2)
    variances = real_product(centred, centred).mean(-2)
    scales = channel_scales(variances, failed, shrinkage)
    standard, amount, unsolved = samples / scales.unsqueeze(-2), shrinkage, failed
    for factor in ESCALATION:
        amount = least_shrinkage(unsolved, amount, samples, factor)
        again = fit(standard, "mask", amount)
        if not (unsolved := again.status == Status.NOT_CONVERGED).any():
            break
    again = again if again.converged.all() else fit(standard, "raise", amount)
    scatter = again.scaled_scatter() * outer(scales)
    inflated = trace(scatter.detach()) > _LARGEST_INFLATION * variances.sum(-1)
    degenerate = failed & (found.status <= Status.DEGENERATE)
    inflated &= degenerate
    if not again.family.fixes_scale and inflated.any():
        raise InputError(
            f"The estimate for {first(name, inflated)} degenerates: {samples.shape[-2]} times are "
            f"too few for {samples.shape[-1]} channels with this family. Pass shrinkage."
        )
    return scatter, again.weights, degenerate


def _usable_scatter(
    samples: Tensor, family: Family | None, location: Any, shrinkage: Any, name: str
) -> Tensor:
    """A robust estimate collapses where most samples share a subspace. This one does not."""
    settings, is_centred = (family, location, shrinkage, name), location == 0
    scatter, _, degenerate = _robust_scatter(samples, *settings)
    if isinstance(shrinkage, str) or shrinkage > 0:
        return scatter
    variances = plain_variances(samples.detach(), is_centred)
    if (sparse := sparse_channels(samples.detach(), scatter.detach(), variances)) is not None:
        stand_ins = filler(samples) * variances.sqrt().unsqueeze(-2)
        scatter, weights, degenerate = _robust_scatter(
            torch.where(sparse.unsqueeze(-2), stand_ins, samples), *settings
        )
        whole = on_the_scale_of(weighted_covariance(samples, weights, is_centred), scatter, sparse)
        scatter = torch.where(sparse.any(-1)[..., None, None], whole, scatter)
    if degenerate.any():
        plain = weighted_covariance(samples, None, is_centred)
        scatter = torch.where(degenerate[..., None, None], plain, scatter)
    return scatter


def _structured_scatter(request: Request, is_compound: bool) -> Tensor:
    settings = _SETTINGS
    fit = (
        compound_fit(request, "auto", settings)
        if is_compound
        else elliptical_fit(request, settings)
    )
    return fit.scaled_scatter()


def signal_covariance(
    signals: Tensor,
    family: Family | None,
    location: Any,
    shrinkage: Any,
    structure: Structure | None = None,
    name: str = "input",
) -> Tensor:
    """The scatter, in the data's units, of ``(..., channels, times)``. A flat signal gives 0.

    No family stands for the compound Gaussian.
    """
    p = signals.shape[-2]
    size = signals.shape[:-2].numel() * p * p * signals.element_size()
    remedy = f"Is p = {p:,} meant? The axes are (..., channels, times)."
    require_memory(size, signals.device, "The result", remedy)
    is_plain = structure is None and not isinstance(shrinkage, str)
    if family is not None and family.weighs_alike and is_plain:
        centred = signals if location == 0 else exactly_centred(signals, -1)
        covariance = hermitian(centred @ centred.mH) / signals.shape[-1]
        if isinstance(shrinkage, Tensor):
            return shrink(covariance, shrinkage)
        if shrinkage:
            return shrink(covariance, trace(covariance).new_full((), shrinkage))
        return covariance

    samples = signals.mT
    flat = (samples == (0 if location == 0 else samples[..., :1, :])).flatten(-2).all(-1)
    if samples.shape[-2] == 1 and flat.all():
        return 0 * signals @ signals.mH
    if flat.any():
        samples = samples + flat[..., None, None] * filler(samples)
    if structure is None:
        scatter = _usable_scatter(samples, family, location, shrinkage, name)
    else:
        request = Request(VectorSamples, name, samples, family or Tyler(), 1.0, location)
        request = request._replace(shrinkage=shrinkage, structure=structure)
        scatter = _structured_scatter(request, family is None)
    return scatter.masked_fill(flat[..., None, None], 0)
