"""From cells under test and a fit of their clutter, to statistics and p-values."""

import functools
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._arrays import as_companion, as_tensor, broadcast_shapes, double_dtype
from .._typing import ArrayLike
from ..distributions.constraints import require_finite_vectors
from ..errors import InputError, first
from ..estimators import EllipticalFit, WindowFit
from ..fitting.failures import Status
from ..linalg.basics import apply_to_rows, identity_like
from ..linalg.factor import whitener
from .calibration import Clutter, p_values
from .statistics import Detector

VectorFit = EllipticalFit | WindowFit
_DRAWS = 8192


class Detection:
    """A detector's ``statistic``, and its ``p_value``, which is computed when it is first read.

    Example:
        >>> fit = te.fit_elliptical(torch.randn(50, 4, dtype=torch.complex64), location=0)
        >>> found = te.detection.rx(torch.ones(7, 4), fit)
        >>> found.statistic.shape == found.p_value.shape == (7,)
        True
    """

    def __init__(self, statistic: Tensor, calibrate: Callable[[], Tensor]) -> None:
        self.statistic, self._calibrate = statistic, calibrate

    @functools.cached_property
    def p_value(self) -> Tensor:
        """The chance that clutter alone gives a statistic at least as large."""
        return self._calibrate()

    def __repr__(self) -> str:
        return f"Detection(shape={tuple(self.statistic.shape)})"


def _vectors(value: Any, name: str, scatter: Tensor, unfitted: Tensor | None = None) -> Tensor:
    p = scatter.shape[-1]
    vectors = as_companion(value, name, double_dtype(scatter.dtype), scatter.device)
    if vectors.shape[-1:] != (p,):
        raise InputError(f"{name} must have shape (..., {p}); got {tuple(vectors.shape)}.")
    if unfitted is not None:
        # A pixel of no data has no fit either.
        broadcast_shapes(**{name: vectors.shape[:-1]}, fit=unfitted.shape)
        vectors = torch.where(unfitted.unsqueeze(-1), 0, vectors)
    require_finite_vectors(vectors, name)
    return vectors


@torch.no_grad()
def _calibrated(
    statistic: Tensor, steering: Tensor, fit: VectorFit, detector: Detector, draws: int
) -> Tensor:
    """Cells are arranged as (problems, steering vectors, the rest)."""
    if fit._recipe.objection:
        raise InputError(f"This fit gives no p-value: {fit._recipe.objection}")
    batch, ndim, p = fit.converged.shape, statistic.ndim, steering.shape[-1]
    own, steered = ((1,) * (ndim - len(x)) + tuple(x) for x in (batch, steering.shape[:-1]))
    kinds = [0 if a != 1 else 1 if b != 1 else 2 for a, b in zip(own, steered)]
    order = sorted(range(ndim), key=kinds.__getitem__)
    sizes = [math.prod(n for n, k in zip(statistic.shape, kinds) if k == j) for j in range(3)]
    steering = steering.expand(*torch.broadcast_shapes(own, steered), p).permute(*order, ndim)
    arranged = statistic.permute(order)
    observed, rows = arranged.reshape(sizes), (fit.status <= Status.NOT_CONVERGED).flatten()

    def flat(x: Any) -> Any:
        return x.detach().double().expand(batch).flatten() if isinstance(x, Tensor) else x

    clutter = Clutter(
        fit.scaled_scatter().detach().reshape(-1, p, p),
        flat(fit.count),
        flat(fit.shrinkage),
        flat(fit._texture()),
        torch.arange(len(rows), device=rows.device),
        fit.family.map(flat),
        fit._recipe,
    )
    found = torch.full_like(observed, torch.nan)
    if rows.any() and found.numel():
        directions = steering.reshape(*sizes[:2], p)[rows]
        found[rows] = p_values(
            clutter.on(rows.nonzero()[:, 0]), directions, observed[rows], detector, draws
        )
    return found.view(arranged.shape).permute([order.index(k) for k in range(ndim)])


def _detect(detector: Detector, x: Any, steering: Any, fit: VectorFit, draws: int) -> Detection:
    if not isinstance(fit, VectorFit) or fit.location is None:
        raise InputError(
            "fit must be one of vectors, from fit_elliptical, fit_compound_gaussian or fit_windows."
        )
    if not (isinstance(draws, Integral) and draws >= 100):
        raise InputError(f"draws must be an integer of 100 or more; got {draws!r}.")
    scatter, lost = fit.scaled_scatter(), fit.status > Status.NOT_CONVERGED
    dtype = torch.promote_types(as_tensor(x, "x").dtype, scatter.dtype).to_real()
    cells = _vectors(x, "x", scatter, lost if lost.any() else None)
    steering = cells.new_ones(cells.shape[-1]) if detector is Detector.RX else steering
    steering = _vectors(steering, "steering", scatter)
    if (zero := (steering == 0).all(-1)).any():
        raise InputError(f"{first('steering', zero)} is zero, and has no direction.")
    broadcast_shapes(x=cells.shape[:-1], steering=steering.shape[:-1], fit=lost.shape)
    # A NaN would reach the gradients of the cells that other problems share.
    scatter = torch.where(lost[..., None, None], identity_like(scatter), scatter)
    frame, location = (
        whitener(scatter.to(cells.dtype)),
        fit.location.masked_fill(lost[..., None], 0),
    )
    whitened = apply_to_rows(frame, cells - location), apply_to_rows(frame, steering)
    statistic = detector.statistic(*whitened).masked_fill(lost, torch.nan)
    fixed = statistic.detach(), steering.detach(), fit, detector, int(draws)
    return Detection(statistic.to(dtype), functools.partial(_calibrated, *fixed))


def anmf(x: ArrayLike, steering: ArrayLike, fit: VectorFit, *, draws: int = _DRAWS) -> Detection:
    """The adaptive normalized matched filter, |sᴴΣ⁻¹z|² / (sᴴΣ⁻¹s · zᴴΣ⁻¹z), for z = x − μ.

    It ignores the cell's power, so with ``Tyler()`` its false alarms are the same for any texture.

    Args:
        x: the cells under test, ``(..., p)``, which took no part in the fit.
        steering: the target's signature s, ``(..., p)``. Both broadcast with the fit's batch.
        fit: of the clutter. Its failed problems give NaN.
        draws: where no formula gives the p-value, the cells that are simulated for each problem.
            No p-value is then below about 1/draws.

    Example:
        >>> fit = te.fit_elliptical(torch.randn(50, 4, dtype=torch.complex64), location=0)
        >>> steering = torch.ones(4)
        >>> bool(te.detection.anmf(steering + torch.randn(4) / 50, steering, fit).p_value < 1e-4)
        True

    Reference:
        E. Conte, M. Lops and G. Ricci, "Asymptotically optimum radar detection in compound-Gaussian
        clutter", IEEE Transactions on Aerospace and Electronic Systems, 1995.
    """
    return _detect(Detector.ANMF, x, steering, fit, draws)


def amf(x: ArrayLike, steering: ArrayLike, fit: VectorFit, *, draws: int = _DRAWS) -> Detection:
    """The adaptive matched filter, |sᴴΣ⁻¹z|² / sᴴΣ⁻¹s, with the arguments of ``anmf``.

    It is the more powerful in Gaussian clutter. Its p-value is for clutter of the family's law;
    for Tyler and the compound Gaussian, of Student's law with the textures that the fit saw; and
    otherwise for Gaussian clutter.

    Example:
        >>> fit = te.fit_elliptical(torch.randn(50, 4, dtype=torch.complex64), location=0)
        >>> bool(te.detection.amf(3 * torch.ones(4), torch.ones(4), fit).p_value < 1e-4)
        True

    Reference:
        F. C. Robey, D. R. Fuhrmann, E. J. Kelly and R. Nitzberg, "A CFAR adaptive matched filter
        detector", IEEE Transactions on Aerospace and Electronic Systems, 1992.
    """
    return _detect(Detector.AMF, x, steering, fit, draws)


def rx(x: ArrayLike, fit: VectorFit, *, draws: int = _DRAWS) -> Detection:
    """The RX detector, zᴴΣ⁻¹z, for a target of any signature. The rest is as in ``amf``.

    Example:
        >>> fit = te.fit_elliptical(torch.randn(50, 4, dtype=torch.complex64), location=0)
        >>> bool(te.detection.rx(torch.tensor([9.0, 0, 0, 0]), fit).p_value < 1e-4)
        True

    Reference:
        I. S. Reed and X. Yu, "Adaptive multiple-band CFAR detection of an optical pattern with
        unknown spectral distribution", IEEE Transactions on Acoustics, Speech, and Signal
        Processing, 1990.
    """
    return _detect(Detector.RX, x, None, fit, draws)
