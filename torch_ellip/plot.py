"""Pictures of a fit, with the ``plot`` extra. Each draws on ``ax``, or new axes, and returns it."""

import matplotlib.pyplot as plt
import numpy as np
import scipy.special
from matplotlib.axes import Axes

from ._typing import ArrayLike
from .diagnostics import tail_probabilities
from .errors import InputError
from .estimators.results import CenterFit, Fit, Report, WishartFit

__all__ = ["convergence", "quantiles", "weights"]


def _axes(fit: Report, ax: Axes | None) -> Axes:
    if fit.converged.numel() != 1:
        raise InputError(f"This draws one fit, not a batch of shape {tuple(fit.converged.shape)}.")
    return ax or plt.subplots()[1]


def quantiles(S: ArrayLike, fit: WishartFit, ax: Axes | None = None) -> Axes:
    """Observed against fitted quantiles of the matrices' sizes and shapes, as normal scores.

    Example:
        >>> from torch_ellip import plot
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> ax = plot.quantiles(S, te.fit_wishart(S, 10, te.StudentT(5)))
    """
    ax = _axes(fit, ax)
    for tail, label in zip(tail_probabilities(S, fit), ("size", "shape")):
        if not tail.isnan().all():
            observed = np.sort(
                -scipy.special.ndtri(tail.numpy(force=True).clip(1e-15, 1 - 1e-15)), None
            )
            expected = scipy.special.ndtri((np.arange(len(observed)) + 0.5) / len(observed))
            ax.plot(expected, observed, ".", label=label)
    ax.axline((0, 0), slope=1, color="black", linewidth=0.8)
    ax.set(xlabel="fitted quantile", ylabel="observed quantile")
    ax.legend()
    return ax


def weights(fit: Fit | CenterFit, ax: Axes | None = None) -> Axes:
    """Each sample's weight. Low ones are outliers. For ``fit_center``, each matrix's size.

    Example:
        >>> from torch_ellip import plot
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> ax = plot.weights(te.fit_wishart(S, 10, te.StudentT(5)))
    """
    ax = _axes(fit, ax)
    name, own = ("size", fit.sizes) if isinstance(fit, CenterFit) else ("weight", fit.weights)
    values = own.numpy(force=True).ravel()
    ax.plot(values, ".")
    ax.set(xlabel="sample", ylabel=name, yscale="log" if values.min() >= 0 else "linear")
    return ax


def convergence(fit: Fit | CenterFit, ax: Axes | None = None) -> Axes:
    """The residual at each iteration, for each problem of a fit with ``keep_history=True``.

    Example:
        >>> from torch_ellip import plot
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> ax = plot.convergence(te.fit_wishart(S, 10, te.StudentT(5), keep_history=True))
    """
    if fit.history is None:
        raise InputError("This fit has no history. Fit again with keep_history=True.")
    ax = ax or plt.subplots()[1]
    history = fit.history.numpy(force=True).reshape(-1, fit.history.shape[-1]).clip(1e-17)
    ax.semilogy(np.arange(1, history.shape[1] + 1), history.T, ".-")
    ax.set(xlabel="iteration", ylabel="relative error")
    return ax
