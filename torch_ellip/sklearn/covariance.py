"""Robust covariances of signals."""

from typing import Any, Self

import numpy as np
import torch

from .._arrays import as_tensor
from .._typing import ArrayLike, Device
from ..errors import InputError
from ..families import Family
from ..fitting.arguments import as_bounded, is_chosen
from ..fitting.structures import Structure
from ..models.signals import TrialModel
from .base import MatrixTransformer, StackEstimator
from .families import FamilyEstimator, vector_family
from .table import EllipticalCovariance

# Pickles of formats 1 and 2 look for both here.
__all__ = ["Covariances", "EllipticalCovariance"]


def _listed(X: Any) -> Any:
    """An array or a series of objects holds one trial in each."""
    return list(X) if getattr(X, "dtype", None) == np.dtype(object) else X


def _is_ragged(X: Any) -> bool:
    return isinstance(X, list | tuple) and len({tuple(np.shape(trial)) for trial in X}) > 1


class Covariances(MatrixTransformer, FamilyEstimator, StackEstimator):
    """Trials ``(N, ..., channels, times)`` to ``(N, ..., channels, channels)``, in one fit.

    X may also be a list of trials of unequal length. A trial that is flat or all NaN gives a zero
    matrix, which the other estimators take for no data. A robust family leaves out dropouts, where
    no channel changes for 8 times or more. A channel that holds one value most of the time takes no
    part in choosing the weights, so it keeps its variance. A trial that has no robust estimate
    otherwise gets its sample covariance, unless most of its samples are one point, which raises.
    Rare bursts above a noise floor are outliers, in one channel as in all.

    Args:
        family: any family or its name, or "compound" for the compound Gaussian; by default
            ``Huber()``. ``Gaussian()`` gives pyriemann's sample covariance.
        shrinkage: in [0, 1], "auto" or "nonlinear".
        structure: a constraint, from ``torch_ellip.structures``.
        assume_centered: take the location as 0, and do not estimate it.
        device: compute there.

    Example:
        >>> from torch_ellip.sklearn import Covariances
        >>> Covariances().transform([torch.randn(4, 200), torch.randn(4, 150)]).shape
        (2, 4, 4)
    """

    # Formats 1 and 2 lack it.
    structure: Any = None

    def __init__(
        self,
        family: Family | str | None = None,
        *,
        shrinkage: float | str = 0.0,
        structure: Structure | None = None,
        assume_centered: bool = False,
        device: Device = None,
    ) -> None:
        self.family = family
        self.shrinkage = shrinkage
        self.structure = structure
        self.assume_centered = assume_centered
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def _signals(self, X: Any) -> torch.Tensor:
        signals = as_tensor(self._on_device(X), "X")
        if signals.ndim < 3 or not signals.shape[-2:].numel():
            raise InputError(f"X must be (N, ..., channels, times); got {tuple(signals.shape)}.")
        return signals

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """There is nothing to learn. This sets ``n_features_in_``, the number of channels."""
        X = _listed(X)
        self.p_ = self._signals([X[0]] if _is_ragged(X) else X).shape[-2]
        return self

    @torch.no_grad()
    def transform(self, X: ArrayLike) -> np.ndarray:
        if not is_chosen(self.shrinkage):
            as_bounded(
                self.shrinkage,
                "shrinkage",
                1,
                getattr(self.shrinkage, "device", torch.device("cpu")),
            )
        family = vector_family(self.family, self.assume_centered)
        location = 0 if self.assume_centered else "joint"
        model = TrialModel(family, location, self.shrinkage, self.structure)
        if not _is_ragged(X := _listed(X)):
            return model.covariances(self._signals(X)).numpy(force=True)
        trials = [as_tensor(self._on_device(trial), "X") for trial in X]
        return model.ragged_covariances(trials).numpy(force=True)
