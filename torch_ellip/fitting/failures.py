"""Why a problem failed, and how that is reported."""

import enum
import re
from collections.abc import Collection
from math import isnan, nan
from typing import Any

import torch
from torch import Tensor

from ..errors import ConvergenceError, EllipError, InputError, subscript
from ..solver.collective import Ranks


class Status(enum.IntEnum):
    """The values of ``fit.status``.

    Example:
        >>> fit = te.fit_elliptical(torch.randn(2, 5), on_failure="mask")
        >>> te.Status(int(fit.status)).name
        'TOO_FEW'
    """

    CONVERGED = 0
    NOT_CONVERGED = 1
    DEGENERATE = 2
    OUT_OF_RANGE = 3
    UNBOUNDED = 4
    SINGULAR = 5
    TOO_FEW = 6
    NO_WEIGHT = 7
    LOW_RANK = 8
    NOT_POSITIVE = 9
    NOT_HERMITIAN = 10
    NOT_FINITE = 11


# Text in brackets is kept only if the function that was called has the argument before its colon.
_OPTIONAL = re.compile(r"\[(\w+):([^\]]*)\]")
_REPAIR = "Repair it[sample_weight:, or leave it out with a sample_weight of 0][zeros:, or fill it "
_REPAIR += "with zeros, which stand for no data]."
_MESSAGES = {
    Status.NOT_FINITE: "{sample} holds NaN or infinity. " + _REPAIR + "[nan_policy: If NaN marks "
    'missing entries, pass nan_policy="omit".]',
    Status.NOT_HERMITIAN: "{sample} is not symmetric (Hermitian). The matrices belong in the last "
    "two axes; pass (S + S.mH) / 2 if the asymmetry is harmless.",
    Status.NOT_POSITIVE: "{sample} is not positive semidefinite, or is zero, so it is no "
    "covariance. " + _REPAIR,
    Status.LOW_RANK: "{sample} is singular, and estimating n needs matrices of full rank. "
    "Drop the redundant channels[n:, or pass n].",
    Status.NO_WEIGHT: "{problem} has no sample of positive weight: it is empty, or its weights are "
    "all zero. Give it a sample.",
    Status.TOO_FEW: "{problem} has too few samples: {detail} usable for {p} channels, so its "
    "scatter is singular or undetermined. Rows are samples: transpose it if samples and channels "
    "are swapped. Otherwise add samples[shrinkage:, or pass shrinkage].",
    Status.SINGULAR: "The sum over {problem} is singular: it has rank {detail} of {p}, so the "
    "channels are linearly dependent (an average reference, ICA, a dead channel). Drop the "
    "redundant channels[shrinkage:, or pass shrinkage].",
    Status.UNBOUNDED: "The likelihood of {problem} has no maximum in n: its matrices are all "
    "proportional, or they have one channel.[n: Pass n.]",
    Status.OUT_OF_RANGE: "The estimate for {problem} overflows or underflows its dtype. Rescale "
    "the data, or use float64.",
    Status.DEGENERATE: "The estimate for {problem} degenerates to a singular matrix: too many "
    "samples lie in one subspace or at one point, or there are too few for this family. Remove "
    "repeated samples (padding, a flat stretch), or add samples.[family: Or choose lighter tails.]"
    "[shrinkage: For a subspace, pass shrinkage.]",
    Status.NOT_CONVERGED: "The fit of {problem} did not converge: {progress} after {iterations} "
    "iterations.[max_iter: Raise max_iter or tol.][init: Or pass init.] If too many samples lie in "
    "one subspace or at one point there is no solution: remove them[shrinkage:, or for a subspace "
    "pass shrinkage].",
}
_MASK = '[on_failure: on_failure="mask" returns the other problems.]'

# A verdict packs a status, a rank and a detail (a sample's index, a count) into one integer, so
# that one maximum finds the gravest fault across ranks. 0 is success.
_STATUS_SHIFT, _RANK_SHIFT = 56, 40


def verdict(flags: Tensor, status: Status, detail: Tensor | int = 0) -> Tensor:
    return flags * ((int(status) << _STATUS_SHIFT) + detail)


def sample_verdict(statuses: Tensor, ranks: Ranks) -> Tensor:
    """The gravest of each problem's per-sample statuses ``(B, K)``, over all ranks."""
    worst, index = torch.nn.functional.pad(statuses, (0, 1)).max(-1)
    packed = (worst.long() << _STATUS_SHIFT) + (ranks.rank << _RANK_SHIFT) + index
    return ranks.max(packed * (worst > 0))


def status_of(verdicts: Tensor) -> Tensor:
    return verdicts >> _STATUS_SHIFT


def is_lost(verdicts: Tensor) -> Tensor:
    """Where there is no answer, not even a rough one."""
    return verdicts >= (Status.NOT_CONVERGED + 1) << _STATUS_SHIFT


def first_cause(earlier: Tensor | None, later: Tensor | None) -> Any:
    """A problem that is lost fails every later step too, and the first reason is the true one."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return torch.where(is_lost(earlier), earlier, torch.maximum(earlier, later))


def failure(
    packed: int,
    name: str,
    index: tuple[int, ...],
    p: int,
    ranks: Ranks,
    arguments: Collection[str],
    **figures: float,
) -> EllipError:
    """``arguments`` are those that a remedy may name."""
    status = Status(packed >> _STATUS_SHIFT)
    rank, detail = divmod(packed % (1 << _STATUS_SHIFT), 1 << _RANK_SHIFT)
    sample = subscript(name, (*index, detail)) + (f" on rank {rank}" if ranks.size > 1 else "")
    residual = figures.get("residual", nan)
    progress = "it made no more progress" if isnan(residual) else f"the residual is {residual:.3g}"
    text = _OPTIONAL.sub(
        lambda x: x[2] * (x[1] in arguments), _MESSAGES[status] + _MASK * bool(index)
    )
    message = text.format(
        sample=sample,
        problem=subscript(name, index),
        detail=detail,
        p=p,
        progress=progress,
        **figures,
    )
    return (ConvergenceError if status == Status.NOT_CONVERGED else InputError)(message)
