"""Robust covariances of signals and of tables."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .._arrays import as_tensor
from ..distributions import Elliptical
from ..errors import InputError, require_choice
from ..estimators import fit_compound_gaussian, fit_elliptical
from ..families import DensityGenerator, Family, Gaussian, Huber
from ..families.base import require_family
from ..fitting.arguments import as_bounded
from ..linalg.basics import apply_to_rows, squared_norm
from ..linalg.factor import whitener
from ..models.signals import trial_covariances
from .base import StackEstimator


def _family(family: Any, assume_centered: bool) -> Family | None:
    """None stands for the compound Gaussian."""
    if isinstance(family, str):
        require_choice("family, if a string,", family, ("compound",))
        if assume_centered:
            raise InputError("About a known location the compound Gaussian is Tyler(). Use that.")
        return None
    require_family(family or Huber())
    return family or Huber()


class Covariances(TransformerMixin, StackEstimator):
    """Trials ``(N, channels, times)`` to covariances ``(N, channels, channels)``, in one fit.

    A channel that holds one value most of the time takes no part in choosing the weights, so it
    keeps its variance. A trial that has no robust estimate otherwise gets its sample covariance,
    unless most of its samples are one point, which raises. Rare bursts above a noise floor are
    outliers, in one channel as in all.

    Args:
        family: any family, or "compound" for the compound Gaussian; by default ``Huber()``.
            ``Gaussian()`` gives pyriemann's sample covariance. Results are in the data's units.
        shrinkage: in [0, 1], or "auto".
        assume_centered: take the location as 0, and do not estimate it.
        device: compute there.
    """

    def __init__(
        self,
        family: Family | str | None = None,
        *,
        shrinkage: float | str = 0.0,
        assume_centered: bool = False,
        device: Any = None,
    ) -> None:
        self.family = family
        self.shrinkage = shrinkage
        self.assume_centered = assume_centered
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    @torch.no_grad()
    def transform(self, X: Any) -> np.ndarray:
        signals = as_tensor(self._on_device(X), "X")
        if signals.ndim != 3 or not signals.shape[1:].numel():
            raise InputError(f"X must be (N, channels, times); got {tuple(signals.shape)}.")
        if self.shrinkage != "auto":
            as_bounded(self.shrinkage, "shrinkage", 1, signals.device)
        family = _family(self.family, self.assume_centered)
        location = 0 if self.assume_centered else "joint"
        return trial_covariances(signals, family, location, self.shrinkage).numpy(force=True)


class EllipticalCovariance(BaseEstimator):
    """A robust location and covariance of rows ``(n, p)``, as in ``sklearn.covariance``.

    It takes the arguments of ``Covariances``. Fitting sets ``location_``, ``covariance_`` (the
    fit's ``scaled_scatter``), ``precision_``, ``weights_``, ``family_`` and ``shrinkage_``.
    """

    __init__ = Covariances.__init__
    family: Any
    shrinkage: Any
    assume_centered: bool
    device: Any

    def _rows(self, X: Any, reset: bool) -> torch.Tensor:
        # scikit-learn's own conversion refuses complex data and some tensors.
        ours = isinstance(X, torch.Tensor) or np.asarray(X).dtype.kind == "c"
        checks = {"ensure_min_samples": 2 if reset else 1, "ensure_all_finite": not reset}
        X = validate_data(self, X, reset=reset, skip_check_array=ours, **({} if ours else checks))
        rows = as_tensor(X, "X").detach().cpu()
        if rows.ndim != 2:
            raise InputError(f"X must have shape (n, p); got {tuple(rows.shape)}.")
        return rows

    @torch.no_grad()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        rows, family = self._rows(X, reset=True), _family(self.family, self.assume_centered)
        weights = None if sample_weight is None else as_tensor(sample_weight, "sample_weight")
        if weights is not None and weights.ndim != 1:
            raise InputError(f"sample_weight must have shape ({len(rows)},).")
        options = {"sample_weight": weights, "shrinkage": self.shrinkage, "device": self.device}
        location = 0 if self.assume_centered else "joint"
        fit = (
            fit_compound_gaussian(rows, **options)
            if family is None
            else fit_elliptical(rows, family, location, **options)
        )
        covariance = fit.scaled_scatter(weights)
        inverse = whitener(covariance)
        self.location_, self.covariance_ = fit.location.numpy(), covariance.numpy()
        self.precision_, self.weights_ = (
            (inverse.mH @ inverse).numpy(force=True),
            fit.weights.numpy(),
        )
        self.family_, self.shrinkage_ = fit.family.map(float), float(fit.shrinkage)
        return self

    def _fitted(self, X: Any) -> list[torch.Tensor]:
        check_is_fitted(self)
        parts = (
            self._rows(X, reset=False),
            as_tensor(self.location_, ""),
            as_tensor(self.covariance_, ""),
        )
        dtype = torch.complex128 if any(part.is_complex() for part in parts) else torch.float64
        return [part.to(dtype) for part in parts]

    def get_precision(self) -> np.ndarray:
        check_is_fitted(self)
        return self.precision_

    def mahalanobis(self, X: Any) -> np.ndarray:
        """The squared Mahalanobis distance of each row."""
        rows, location, covariance = self._fitted(X)
        return squared_norm(apply_to_rows(whitener(covariance), rows - location)).numpy()

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood: the family's if it has a density, or else the Gaussian's."""
        rows, location, covariance = self._fitted(X)
        family = self.family_ if isinstance(self.family_, DensityGenerator) else Gaussian()
        return float(Elliptical(location, covariance, family).log_prob(rows).mean())
