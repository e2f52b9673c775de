"""Whether sample matrices are covariances. The tests are on correlations, so have no units."""

from typing import Any

import torch
from torch import Tensor

from ..._arrays import as_numpy
from ...kernels import fits as kernels
from ...linalg.basics import add_identity, all_finite, can_branch, can_compile, real_entries, trace
from ...linalg.defects import asymmetry, correlation
from ...linalg.factor import cholesky, failed
from ...linalg.threads import team
from ..failures import Status


def _are_plainly_sound(matrices: Tensor, tolerance: float, hidden: Tensor | None) -> bool:
    """A screen that makes few passes, and that any matrix at fault fails."""
    if can_branch(matrices) and can_compile(matrices.device):
        flat = as_numpy(matrices.reshape(-1, *matrices.shape[-2:]))
        sound: Any = kernels.screen(flat, tolerance, team())
        return bool((sound if hidden is None else sound | as_numpy(hidden.flatten())).all())
    sound = (matrices == matrices.mH).all((-2, -1)) & ~failed(cholesky(matrices.detach()))
    return bool((sound if hidden is None else sound | hidden).all())


def matrix_defects(
    matrices: Tensor, tolerance: float | None, hidden: Tensor | None = None
) -> Tensor | None:
    """A ``Status`` for each matrix that is not ``hidden``, or None if all of those are sound.

    A matrix passes if adding p times ``tolerance`` of its diagonal makes it positive definite, so
    singular ones do. A ``tolerance`` of None asks only that it be finite.
    """
    p = matrices.shape[-1]
    if not matrices.numel() or (tolerance is None and all_finite(matrices)):
        return None
    if tolerance is not None and _are_plainly_sound(matrices, tolerance, hidden):
        return None
    statuses = torch.zeros(matrices.shape[:-2], dtype=torch.uint8, device=matrices.device)
    if tolerance is not None:
        unit = correlation(matrices)
        lifted = add_identity(unit, unit.real.new_full((), p * tolerance))
        positive = (trace(matrices) > 0) & ~failed(cholesky(lifted))
        statuses.masked_fill_(~positive, Status.NOT_POSITIVE)
        statuses.masked_fill_(asymmetry(unit) > tolerance, Status.NOT_HERMITIAN)
    statuses.masked_fill_(~real_entries(matrices).isfinite().all(-1), Status.NOT_FINITE)
    statuses = statuses if hidden is None else statuses.masked_fill_(hidden, 0)
    return statuses if statuses.any() else None
