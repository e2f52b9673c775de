"""The robust centre of sample covariances of any rank, as layers need it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_weights, double_dtype
from .._precision import full_precision
from ..families import DensityGenerator
from ..fitting.batch import as_batch
from ..fitting.engine import eager, fit
from ..fitting.settings import Settings
from ..linalg.basics import diagonal, identity_like, trace
from ..linalg.factor import require_finite, unwhiten
from .any_rank import ESCALATION, channel_scales, least_shrinkage, outer
from .center import center_request, solve_center
from .fields import Fields
from .groups import Groups
from .quick_center import ROUGH, quick_whitener
from .shrinkage import with_choices
from .wishart import wishart_request


class Center(NamedTuple):
    """The robust centre of sample covariances, at their scale.

    ``whitener`` is in double precision. ``empty`` flags the sets that are all zero, whose centre
    means nothing, and is None if there are none.
    """

    whitener: Tensor
    empty: Tensor | None


@eager
def robust_center(
    matrices: Tensor,
    n: float,
    family: DensityGenerator | None,
    weights: Any = None,
    shrinkage: Any = 0.0,
) -> Center:
    """The centre of each set ``(..., K, p, p)``. Zero matrices take no part.

    With no family it is that of ``fit_center``.
    """
    present, empty = trace(matrices.detach()) != 0, None
    if not (present.numel() and present.all()):
        if (flags := ~present.any(-1)).any():
            matrices = matrices + flags[..., None, None, None] * identity_like(matrices)
            present, empty = present | flags.unsqueeze(-1), flags
        if weights is not None:
            weights = as_weights(weights, "weights", present.shape[-1], present.device)
        weights = present if weights is None else weights * present

    def attempt(data: Tensor, on_failure: str, amount: Any) -> tuple[Tensor, Tensor]:
        """The whitener, and where the fit failed."""
        given = {"sample_weight": weights, "shrinkage": amount}
        settings = Settings(on_failure=on_failure, trusted=True, exact=True, lean=True)
        if family is None:
            batch, solution, scaled = solve_center(center_request("input", data, **given), settings)
            frames = scaled.whitener
        else:
            request = wishart_request("input", data, n, family, **given)
            solution = fit(batch := with_choices(as_batch(request, settings)))
            assert solution.values.whitener is not None
            frames = solution.values.whitener * n**-0.5
        frames = frames if batch.rows.units is None else frames / batch.rows.units.unsqueeze(-2)
        shaped = Fields(batch, solution).shaped
        return shaped(frames), shaped(solution.verdicts != 0)

    whitener, failed = attempt(matrices, "mask", shrinkage)
    if not failed.any():
        return Center(whitener, empty)

    fixed = matrices.detach()
    shapes = (diagonal(fixed) / trace(fixed).unsqueeze(-1)).nan_to_num(0, 0, 0).sum(-2)
    scales = channel_scales(shapes / shapes.sum(-1, keepdim=True), failed, shrinkage)
    standard, amount = matrices / outer(scales).unsqueeze(-3), shrinkage
    for factor in ESCALATION:
        amount = least_shrinkage(failed, amount, matrices, factor)
        on_failure = "raise" if factor == ESCALATION[-1] else "mask"
        whitener, failed = attempt(standard, on_failure, amount)
        if not failed.any():
            break
    return Center(whitener / scales.unsqueeze(-2), empty)


@eager
def group_whiteners(
    matrices: Tensor,
    groups: Groups,
    n: float,
    family: DensityGenerator | None,
    settled: float = ROUGH,
) -> Center:
    """The whiteners of the robust centres of the groups of ``(K, p, p)``."""
    if family is None and (frame := quick_whitener(matrices, groups, settled)) is not None:
        return Center(frame, None)
    if groups.codes is None:
        return robust_center(matrices, n, family)
    require_finite(matrices, "input")
    sizes = groups.codes.bincount(minlength=groups.sets).tolist()
    parts = matrices[groups.codes.argsort(stable=True)].split(sizes)
    found = [robust_center(x, n, family) for x in parts]
    empty = torch.tensor([x.empty is not None for x in found], device=matrices.device)
    return Center(torch.stack([x.whitener for x in found]), empty if empty.any() else None)


@eager
def _in_plain_steps(matrices: Tensor, weights: Any) -> Tensor | None:
    """As accurate as a fit in that precision."""
    settled, share = 1e-4 if matrices.dtype.to_real() == torch.float32 else 1e-8, None
    if weights is not None:
        weights = as_weights(weights, "weights", matrices.shape[-3], matrices.device)
        if weights.shape != matrices.shape[:-2] or not (weights >= 0).all():
            return None
        share = (weights / weights.sum(-1, keepdim=True)).to(matrices.dtype.to_real())
    with full_precision(matrices.device):
        return quick_whitener(matrices, Groups(), settled, share)


def pooled_center(
    matrices: Tensor, n: float, family: DensityGenerator | None, weights: Any, shrinkage: Any
) -> Tensor:
    """The differentiable ``robust_center``, which is 0 for a set that is all zero."""
    is_plain = family is None and not isinstance(shrinkage, Tensor) and shrinkage == 0
    if is_plain and matrices.numel() and (frame := _in_plain_steps(matrices, weights)) is not None:
        return unwhiten(frame.to(double_dtype(frame.dtype))).to(frame.dtype)
    whitener, empty = robust_center(matrices, n, family, weights, shrinkage)
    center = unwhiten(whitener).to(matrices.dtype)
    return center if empty is None else center.masked_fill(empty[..., None, None], 0)
