"""The robust covariance of a table."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .._arrays import as_tensor, as_weights
from .._typing import ArrayLike, Device
from ..distributions import Elliptical
from ..distributions.constraints import require_finite_vectors
from ..errors import EllipError, InputError
from ..families import DensityGenerator, Family, Gaussian
from ..fitting.structures import Structure
from ..models.table import fit_table, free_channels, squared_distances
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


def _is_complex_or_has_na(X: np.ndarray) -> bool:
    if X.dtype.kind == "O":
        return any(type(x).__name__ == "NAType" for x in X.flat)
    return X.dtype.kind == "c"


def _counted(rows: Tensor, weights: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows of positive weight, and their weights."""
    if weights is None:
        return rows.numpy(force=True), np.ones(len(rows))
    return rows[weights > 0].numpy(force=True), weights[weights > 0].numpy(force=True)


class EllipticalCovariance(FamilyEstimator):
    """A robust location and covariance of rows ``(n, p)``, as in ``sklearn.covariance``.

    It takes the arguments of ``Covariances``; ``nan_policy``, as in ``fit_elliptical``; and for
    ``partial_fit`` a ``half_life``, the number of later rows that halve one's weight.

    Attributes:
        location_, scatter_: the fit's location and ``scaled_scatter``.
        covariance_: that of the fitted law, which is ν/(ν − 2) times the scatter for Student's. If
            the law has none, as for ν ≤ 2, the rows' own mean squared distance sets the factor.
            For a family with no law it is the scatter.
        precision_: its inverse. With constant or dependent columns, a generalized one.
        weights_, family_, shrinkage_, rank_: those of the fit.

    Example:
        >>> from torch_ellip.sklearn import EllipticalCovariance
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> EllipticalCovariance("student", shrinkage="auto").fit(X).precision_.shape
        (4, 4)
    """

    # Formats 1 and 2 lack these.
    half_life: float | None = None
    structure: Any = None
    nan_policy = "raise"

    def __init__(
        self,
        family: Family | str | None = None,
        *,
        shrinkage: float | str = 0.0,
        structure: Structure | None = None,
        nan_policy: str = "raise",
        assume_centered: bool = False,
        half_life: float | None = None,
        device: Device = None,
    ) -> None:
        self.family = family
        self.shrinkage = shrinkage
        self.structure = structure
        self.nan_policy = nan_policy
        self.assume_centered = assume_centered
        self.half_life = half_life
        self.device = device

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "covariance_" in state:
            # Formats 1 and 2 held the scatter under this name.
            state = {"scatter_": state["covariance_"], "rank_": None} | state
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.nan_policy == "omit"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "covariance_")

    def _rows(self, X: Any, reset: bool, fewest: int = 1, finite: bool | str = False) -> Tensor:
        # scikit-learn's own conversion refuses these.
        ours = isinstance(X, Tensor) or _is_complex_or_has_na(np.asarray(X))
        checks = {"ensure_min_samples": fewest, "ensure_all_finite": finite}
        X = validate_data(self, X, reset=reset, skip_check_array=ours, **({} if ours else checks))
        rows = as_tensor(X, "X").detach().cpu()
        if rows.ndim != 2:
            raise InputError(f"X must have shape (n, p); got {tuple(rows.shape)}.")
        return rows

    def _estimate(self, rows: Tensor, weights: Tensor | None) -> None:
        family = vector_family(self.family, self.assume_centered)
        options = {"shrinkage": self.shrinkage, "structure": self.structure, "device": self.device}
        table = fit_table(rows, family, self.assume_centered, weights, self.nan_policy, **options)
        self.location_, self.scatter_, self.covariance_, self.precision_ = (
            x.numpy(force=True) for x in table[:4]
        )
        fit = table.fit
        self.weights_, self.family_ = fit.weights.numpy(), fit.family.map(float)
        self.shrinkage_ = float(fit.shrinkage)
        self.rank_ = None if fit.rank is None else int(fit.rank)

    @torch.no_grad()
    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        rows = self._rows(X, reset=True, fewest=2)
        weights = _checked_weights(sample_weight, rows)
        self._estimate(rows, weights)
        self._reservoir = Reservoir.after_fit(*_counted(rows, weights), self.half_life)
        return self

    @torch.no_grad()
    def partial_fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to the stream. It is fitted once it has a few more rows than channels.

        With a robust family, a burst far beyond the estimate so far is left out until it is nearly
        half the weight, and so is a row that repeats the last four. ``weights_`` are those of the
        rows that stand for the stream.
        """
        is_new = not hasattr(self, "_reservoir")
        if is_new and self.__sklearn_is_fitted__():
            raise InputError("This estimator was saved without a sample of its data. Fit it again.")
        rows = self._rows(X, reset=is_new)
        weights = _checked_weights(sample_weight, rows)
        seen = rows.masked_fill(rows.isnan() & (self.nan_policy == "omit"), 0)
        require_finite_vectors(
            seen if weights is None else seen.where(weights[:, None] > 0, 0), "X"
        )
        if is_new:
            self._reservoir = Reservoir(rows.numpy(force=True))
        new: Any = _counted(rows, weights)
        if not isinstance(vector_family(self.family, self.assume_centered), Gaussian):
            new = self._reservoir.without_dropouts(*new)
        self._reservoir.add(new[0], new[1], self.half_life)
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
        parts = rows, as_tensor(self.location_, ""), as_tensor(self.scatter_, "")
        dtype = torch.complex128 if any(part.is_complex() for part in parts) else torch.float64
        return [part.to(dtype) for part in parts]

    def _new_rows(self, X: Any) -> Tensor:
        check_is_fitted(self)
        omits = self.nan_policy == "omit"
        rows = self._rows(X, reset=False, finite="allow-nan" if omits else True)
        require_finite_vectors(rows.masked_fill(rows.isnan() & omits, 0), "X")
        return rows

    def _marginals(self, rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For each set of known columns: a mask of its rows, those rows centred, its scatter."""
        rows, location, scatter = self._widened(rows)
        known = ~rows.isnan()
        everything = known.new_ones(1, len(location)), torch.zeros_like(known[:, 0])
        patterns, kinds = everything if known.all() else known.unique(dim=0, return_inverse=True)
        for kind, own in enumerate(patterns):
            if scatter.diagonal()[own].any():
                which = kinds == kind
                yield which, rows[which][:, own] - location[own], scatter[own][:, own]

    def _distances(self, rows: Tensor) -> Tensor:
        rows, location, scatter = self._widened(rows)
        gaps = rows - location
        return (
            squared_distances(gaps.masked_fill(gaps.isnan(), 0), scatter, self._rounding)
            / self._factor
        )

    @property
    def _rounding(self) -> torch.dtype:
        return as_tensor(self.scatter_, "").dtype

    @property
    def _factor(self) -> float:
        return float(self.covariance_.trace().real / self.scatter_.trace().real)

    def get_precision(self) -> np.ndarray:
        check_is_fitted(self)
        return self.precision_

    def mahalanobis(self, X: ArrayLike) -> np.ndarray:
        """Each row's squared distance under ``covariance_``; with gaps, on its known columns."""
        rows = self._new_rows(X)
        found = rows.new_zeros(len(rows), dtype=torch.float64)
        for which, centred, scatter in self._marginals(rows):
            found[which] = squared_distances(centred, scatter, self._rounding) / self._factor
        return found.numpy()

    def score(self, X: ArrayLike, y: ArrayLike | None = None) -> float:
        """The mean log-likelihood: the family's if it has a density, or else the Gaussian's.

        A row with gaps counts by its known columns.
        """
        rows, total = self._new_rows(X), 0.0
        family = self.family_ if isinstance(self.family_, DensityGenerator) else Gaussian()
        for _, centred, scatter in self._marginals(rows):
            own = free_channels(scatter, self._rounding)
            law = Elliptical(scatter.new_zeros(len(own)), scatter[own][:, own], family)
            total += float(law.log_prob(centred[:, own]).sum())
        return total / len(rows)
