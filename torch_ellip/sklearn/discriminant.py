"""Classification of covariances."""

import functools
import math
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d
from threadpoolctl import ThreadpoolController
from torch import Tensor

from .._arrays import as_weights
from .._typing import ArrayLike, Device
from ..errors import ConvergenceError
from ..families import DensityGenerator
from ..models import Discriminant, fit_discriminant
from ..models.stacking import TangentHead, fit_stack
from .base import StackEstimator
from .families import FamilyEstimator, as_family

_MOST_STEPS = 10_000
_LARGE = 2**24
_threads = functools.cache(ThreadpoolController)


def _encoded(y: Any) -> tuple[np.ndarray, np.ndarray]:
    y = column_or_1d(y)
    check_classification_targets(y)
    return np.unique(y, return_inverse=True)


class _Classifier(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, StackEstimator
):
    classes_: np.ndarray

    @property
    def _n_features_out(self) -> int:
        return len(self.classes_)

    def _logits(self, X: Any) -> Tensor:
        model, X = self._model(Discriminant, X)
        return model.logits(X)

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The affine-invariant distance to each class's centre, ``(N, classes)``; 0 for no data."""
        model, X = self._model(Discriminant, X)
        return model.distances(X).numpy(force=True)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Log-posteriors ``(N, classes)``; for two classes, the log-odds of the second."""
        logs = self.predict_log_proba(X)
        return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        return self._logits(X).log_softmax(-1).numpy(force=True)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """A matrix that holds no data gets the priors."""
        return self._logits(X).softmax(-1).numpy(force=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self._logits(X).numpy(force=True).argmax(-1)
        return self.classes_[best]


class WishartDiscriminantAnalysis(FamilyEstimator, _Classifier):
    """Classify sample covariances ``(N, p, p)``, real or complex, with calibrated probabilities.

    The arguments are those of ``torch_ellip.models.fit_discriminant``, and ``device`` to compute
    on. Fitting sets ``classes_``, and each field of ``Discriminant`` with a trailing underscore.

    Example:
        >>> from torch_ellip.sklearn import WishartDiscriminantAnalysis
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> y = np.arange(40) % 2
        >>> C[y == 1, 0, 0] *= 9
        >>> WishartDiscriminantAnalysis().fit(C, y).predict_proba(C).shape
        (40, 2)
    """

    def __init__(
        self,
        n: float | None = None,
        family: DensityGenerator | str | None = None,
        *,
        priors: ArrayLike | None = None,
        denoising: float | str = "auto",
        calibrate: bool = True,
        device: Device = None,
    ) -> None:
        self.n = n
        self.family = family
        self.priors = priors
        self.denoising = denoising
        self.calibrate = calibrate
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        classes, labels = _encoded(y)
        model = fit_discriminant(
            self._on_device(X),
            labels,
            self.n,
            as_family(self.family),
            priors=self.priors,
            sample_weight=sample_weight,
            denoising=self.denoising,
            calibrate=self.calibrate,
        )
        self._store(model)
        self.classes_ = classes
        return self


def _logistic(
    features: Tensor, labels: Tensor, weights: Tensor, inverse_penalty: float
) -> tuple[Tensor, Tensor]:
    model = LogisticRegression(alpha=1 / inverse_penalty, max_iter=_MOST_STEPS)
    model.fit(*(x.numpy(force=True) for x in (features, labels, weights)))
    if model.n_iter_.max() >= _MOST_STEPS:
        raise ConvergenceError(
            f"The logistic regression did not converge in {_MOST_STEPS} steps. Use "
            "WishartDiscriminantAnalysis, which needs none."
        )
    found = features.new_tensor(np.column_stack([model.coef_, model.intercept_]))
    found = found if len(found) > 1 else torch.cat([-found, found]) / 2
    return found[:, :-1], found[:, -1]


class CovarianceClassifier(_Classifier):
    """The classifier to use by default on covariances ``(N, p, p)``. It needs no tuning.

    It blends the scores of ``WishartDiscriminantAnalysis`` with a logistic regression in the
    tangent space, by weights that are cross-validated. A matrix that lies far from every class is
    left to the first, which resists artefacts. The probabilities are calibrated.

    Fitting sets ``classes_``, the attributes of ``WishartDiscriminantAnalysis``, the regression's
    ``coef_`` and ``intercept_``, and the weights ``blend_``.

    Args:
        class_weight: a weight for each class, or "balanced" for equal priors.
        device: compute there, but for the regression.

    Example:
        >>> from torch_ellip.sklearn import CovarianceClassifier
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> y = np.arange(40) % 2
        >>> C[y == 1, 0, 0] *= 9
        >>> CovarianceClassifier().fit(C[:30], y[:30]).score(C[30:], y[30:])
        1.0
    """

    def __init__(
        self, *, class_weight: dict[Any, float] | str | None = None, device: Device = None
    ):
        self.class_weight = class_weight
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        (classes, labels), priors = _encoded(y), None
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            priors = np.ones(len(classes))
        elif self.class_weight is not None:
            given = np.ones(len(labels)) if sample_weight is None else sample_weight
            given = as_weights(given, "sample_weight", len(labels), torch.device("cpu")).numpy()
            sample_weight = given * compute_sample_weight(self.class_weight, classes[labels])
        X = self._on_device(X)
        # NumPy's idle threads spin, and on a small fit would slow torch's several times.
        with _threads().limit(limits=1 if math.prod(X.shape) < _LARGE else None, user_api="blas"):
            models = fit_stack(X, labels, sample_weight, priors, _logistic)
        for model in models:
            self._store(model)
        self.classes_ = classes
        return self

    def _logits(self, X: Any) -> Tensor:
        discriminant, X = self._model(Discriminant, X)
        return self._model(TangentHead, X)[0].logits(discriminant, X)
