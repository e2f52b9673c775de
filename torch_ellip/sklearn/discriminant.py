"""Classification of covariances."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d
from torch import Tensor

from ..families import DensityGenerator
from ..models import Discriminant, fit_discriminant
from .base import StackEstimator


class WishartDiscriminantAnalysis(ClassifierMixin, StackEstimator):
    """Classify sample covariances ``(N, p, p)``, real or complex, with calibrated probabilities.

    The arguments are those of ``torch_ellip.models.fit_discriminant``, and ``device`` to compute
    on. Fitting sets ``classes_``, and each field of ``Discriminant`` with a trailing underscore.
    """

    def __init__(
        self,
        n: float | None = None,
        family: DensityGenerator | None = None,
        *,
        priors: Any = None,
        denoising: float | str = "auto",
        calibrate: bool = True,
        device: Any = None,
    ) -> None:
        self.n = n
        self.family = family
        self.priors = priors
        self.denoising = denoising
        self.calibrate = calibrate
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = column_or_1d(y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        model = fit_discriminant(
            self._on_device(X),
            labels,
            self.n,
            self.family,
            priors=self.priors,
            sample_weight=sample_weight,
            denoising=self.denoising,
            calibrate=self.calibrate,
        )
        self._store(model)
        self.classes_ = classes
        return self

    def _logits(self, X: Any) -> Tensor:
        model, X = self._model(Discriminant, X)
        return model.logits(X)

    def decision_function(self, X: Any) -> np.ndarray:
        """Log-posteriors ``(N, classes)``; for two classes, the log-odds of the second."""
        logs = self.predict_log_proba(X)
        return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return self._logits(X).log_softmax(-1).numpy(force=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._logits(X).softmax(-1).numpy(force=True)

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).numpy(force=True).argmax(-1)
        return self.classes_[best]
