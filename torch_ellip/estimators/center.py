"""The centre of sample covariances, with no model."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._typing import ArrayLike, Device, Group
from ..families import Tyler
from ..families.base import Parameter
from ..fitting.batch import Batch, Request, as_batch
from ..fitting.chunks import merged, problems, where_true
from ..fitting.engine import eager, fit
from ..fitting.failures import is_lost
from ..fitting.problem import Problem
from ..fitting.samples.base import joined
from ..fitting.samples.saturated import SaturatedMatrices, shape_and_size, shrunk_blocks
from ..fitting.settings import Settings, arguments_of
from ..fitting.solution import Solution
from ..linalg.basics import factor_logdet, frobenius_inner
from ..linalg.factor import cholesky, unwhiten
from ..linalg.fusion import fused
from .fields import Fields
from .results import CenterFit, Report
from .shrinkage import with_choices
from .sizes import typical_size


class Scaled(NamedTuple):
    """The centre's whitener, and each matrix's size, −log det of its shape, and share."""

    whitener: Tensor
    sizes: Tensor
    misfits: Tensor
    shares: Tensor


@fused(2, 2)
def _statistics(x: Tensor, frame: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape, size = shape_and_size(x, frame)
    misfit = -factor_logdet(cholesky(shape.detach()))
    return size, frobenius_inner(shape, shape) / x.shape[-1], misfit.nan_to_num(math.inf, math.inf)


def _scaled(problem: Problem, frame: Tensor) -> Scaled:
    samples = problem.samples
    blocks = [_statistics(x, frame.unsqueeze(1)) for x in shrunk_blocks(samples, problem.shrinkage)]
    sizes, spreads, misfits = (joined(parts, samples.count) for parts in zip(*blocks))
    # A matrix that this package computed may be zero, and then has no size.
    shares = samples.shares() * (sizes > 0)
    shares = shares / samples.ranks.sum(shares.sum(-1, keepdim=True))
    size = typical_size(sizes, spreads, shares, samples.p, samples.c, samples.ranks)
    return Scaled(frame * size.rsqrt().unsqueeze(-1), sizes / size, misfits, shares.detach())


def center_request(name: str, C: Any, **more: Any) -> Request:
    return Request(SaturatedMatrices, name, C, Tyler(), **more)


def solve_center(request: Request, settings: Settings) -> tuple[Batch, Solution, Scaled]:
    """The engine finds the shape, and the sizes in its frame give the scale."""
    batch = as_batch(request, settings._replace(exact=True, lean=True))
    # n only sets the least noise that "auto" shrinkage allows for.
    batch = with_choices(batch.with_rows(n=float(batch.p)))
    solution = fit(batch)
    frames, forms = solution.values.whitener, solution.values.forms
    assert frames is not None and forms is not None
    index = where_true(~is_lost(solution.verdicts))
    parts = [_scaled(problem, frame) for problem, frame in problems(batch, index, frames)]
    return batch, solution, merged(Scaled(frames, forms, forms, forms), index, parts, batch.home)


@eager
def center_fit(request: Request, settings: Settings) -> CenterFit:
    batch, solution, scaled = solve_center(request, settings)
    fields, lost = Fields(batch, solution), is_lost(solution.verdicts)
    report = {
        key: x for key, x in fields.common().items() if key not in ("weights", "family", "rank")
    }
    frames = scaled.whitener
    if settings.on_failure == "mask":
        # A NaN would reach the gradient of a shared argument.
        frames = torch.where(lost[:, None, None], torch.eye(batch.p, device=frames.device), frames)
    center = unwhiten(frames).masked_fill(lost[:, None, None], math.nan)
    count = fields.given(batch.effective_count()).masked_fill(fields.shaped(lost), math.nan)
    return CenterFit(
        **report,
        center=fields.scatter(center),
        sizes=fields.real(scaled.sizes),
        count=count.detach(),
        _misfits=fields.shaped(scaled.misfits),
        _shares=fields.shaped(scaled.shares),
        _units=None if batch.rows.units is None else fields.shaped(batch.rows.units.detach()),
    )


def fit_center(
    C: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    shrinkage: Parameter | str = 0.0,
    init: ArrayLike | Report | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    keep_history: bool = False,
    progress: bool = False,
    device: Device = None,
    process_group: Group = None,
) -> CenterFit:
    """The robust centre of sample covariances, on their own scale. It needs no model.

    It resists matrices that are too loud, too quiet, that hold a large source or that have a dead
    channel. It is affine equivariant, and for Wishart matrices it estimates their mean. In the
    frame that it whitens, the mean of R / tr R is a multiple of I, for R = (I + 1.5·p·C / tr C)⁻¹.

    Leading dimensions are independent problems. The result is differentiable in the data, the
    weights and the shrinkage.

    Args:
        C: ``(..., K, p, p)``. A matrix may be singular if their sum is not.
        sample_weight: ``(..., K)``, non-negative. A matrix of weight 0 may hold anything.
        shrinkage: ρ in [0, 1], or "auto". Each matrix becomes (1−ρ)·C + ρ·tr(C)/p·I.

    Other arguments and errors are as in ``fit_wishart``.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> C[:4] *= 1e6  # artefacts
        >>> fit = te.fit_center(C)
        >>> bool((fit.center - torch.eye(3)).abs().max() < 0.3)
        True
    """
    settings = Settings(
        "auto",
        tol,
        max_iter,
        on_failure,
        keep_history,
        progress,
        device,
        process_group,
        arguments=arguments_of(fit_center),
    )
    options = {"sample_weight": sample_weight, "shrinkage": shrinkage, "init": init}
    return center_fit(center_request("C", C, **options), settings)
