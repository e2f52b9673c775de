"""The robust covariance of a table."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .._arrays import as_tensor, as_weights
from ..distributions import Elliptical
from ..distributions.constraints import require_finite_vectors
from ..errors import EllipError, InputError
from ..estimators import fit_compound_gaussian, fit_elliptical
from ..families import DensityGenerator, Family, Gaussian
from ..linalg.basics import apply_to_rows, squared_norm
from ..linalg.factor import whitener
from ..models.tails import without_gross
from .families import FamilyEstimator, vector_family
from .stream import Reservoir

# A stream of fewer rows a channel may have no estimate yet.
_YOUNG = 4


def _checked_weights(sample_weight: Any, rows: Tensor) -> Tensor | None:
    if sample_weight is None:
        return None
    weights = as_weights(
        as_tensor(sample_weight, "sample_weight").cpu(), "sample_weight", len(rows), rows.device
    )
    if weights.ndim != 1:
        raise InputError(f"sample_weight must have shape ({len(rows)},).")
    return weights


def _counted(rows: Tensor, weights: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows of positive weight, and their weights."""
    if weights is None:
        return rows.numpy(force=True), np.ones(len(rows))
    return rows[weights > 0].numpy(force=True), weights[weights > 0].numpy(force=True)


class EllipticalCovariance(FamilyEstimator):
    """A robust location and covariance of rows ``(n, p)``, as in ``sklearn.covariance``.

    It takes the arguments of ``Covariances``, and for ``partial_fit`` a ``half_life``: the number
    of later rows that halve one's weight. By default nothing is forgotten. Fitting sets
    ``location_``, ``covariance_`` (the fit's ``scaled_scatter``), ``precision_``, ``weights_``,
    ``family_`` and ``shrinkage_``.
    """

    # Formats 1 and 2 lack it.
    half_life: float | None = None

    def __init__(
        self,
        family: Family | str | None = None,
        *,
        shrinkage: float | str = 0.0,
        assume_centered: bool = False,
        half_life: float | None = None,
        device: Any = None,
    ) -> None:
        self.family = family
        self.shrinkage = shrinkage
        self.assume_centered = assume_centered
        self.half_life = half_life
        self.device = device

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "covariance_")

    def _rows(self, X: Any, reset: bool, fewest: int = 1, finite: bool = False) -> Tensor:
        # scikit-learn's own conversion refuses complex data and some tensors.
        ours = isinstance(X, Tensor) or np.asarray(X).dtype.kind == "c"
        checks = {"ensure_min_samples": fewest, "ensure_all_finite": finite}
        X = validate_data(self, X, reset=reset, skip_check_array=ours, **({} if ours else checks))
        rows = as_tensor(X, "X").detach().cpu()
        if rows.ndim != 2:
            raise InputError(f"X must have shape (n, p); got {tuple(rows.shape)}.")
        return rows

    def _estimate(self, rows: Tensor, weights: Tensor | None) -> None:
        family = vector_family(self.family, self.assume_centered)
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

    @torch.no_grad()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        rows = self._rows(X, reset=True, fewest=2)
        weights = _checked_weights(sample_weight, rows)
        self._estimate(rows, weights)
        self._reservoir = Reservoir.after_fit(*_counted(rows, weights), self.half_life)
        return self

    @torch.no_grad()
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to the stream. It is fitted once it has a few more rows than channels.

        With a robust family, a burst far beyond the estimate so far is left out until it is nearly
        half the weight, and so is a row that repeats the last four. ``weights_`` are those of the rows that stand for the stream.
        """
        is_new = not hasattr(self, "_reservoir")
        if is_new and self.__sklearn_is_fitted__():
            raise InputError("This estimator was saved without a sample of its data. Fit it again.")
        rows = self._rows(X, reset=is_new)
        weights = _checked_weights(sample_weight, rows)
        require_finite_vectors(
            rows if weights is None else rows.where(weights[:, None] > 0, 0), "X"
        )
        if is_new:
            self._reservoir = Reservoir(rows.numpy(force=True))
        new: Any = _counted(rows, weights)
        if not isinstance(vector_family(self.family, self.assume_centered), Gaussian):
            new = self._reservoir.without_dropouts(*new)
        self._reservoir.add(*new, self.half_life)
        if self._reservoir.is_due:
            self._follow(*map(torch.from_numpy, self._reservoir.sample()))
        return self

    def _follow(self, rows: Tensor, weights: Tensor) -> None:
        is_young = len(rows) < _YOUNG * rows.shape[1]
        if self.__sklearn_is_fitted__() and not is_young and not self.family_.weighs_alike:
            weights = without_gross(self._distances(rows).sqrt(), weights / weights.sum())
        try:
            self._estimate(rows, weights)
        except EllipError:
            if not is_young:
                raise

    def _widened(self, rows: Tensor) -> list[Tensor]:
        parts = rows, as_tensor(self.location_, ""), as_tensor(self.covariance_, "")
        dtype = torch.complex128 if any(part.is_complex() for part in parts) else torch.float64
        return [part.to(dtype) for part in parts]

    def _new_rows(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return self._rows(X, reset=False, finite=True)

    def _distances(self, rows: Tensor) -> Tensor:
        rows, location, covariance = self._widened(rows)
        return squared_norm(apply_to_rows(whitener(covariance), rows - location))

    def get_precision(self) -> np.ndarray:
        check_is_fitted(self)
        return self.precision_

    def mahalanobis(self, X: Any) -> np.ndarray:
        """The squared Mahalanobis distance of each row."""
        return self._distances(self._new_rows(X)).numpy()

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood: the family's if it has a density, or else the Gaussian's."""
        rows, location, covariance = self._widened(self._new_rows(X))
        family = self.family_ if isinstance(self.family_, DensityGenerator) else Gaussian()
        return float(Elliptical(location, covariance, family).log_prob(rows).mean())
