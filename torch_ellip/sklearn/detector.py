"""Artefacts in a recording or a live stream."""

from typing import Self

import numpy as np
from sklearn.base import OutlierMixin

from .._typing import ArrayLike, Device
from ..models.detector import Detector, fit_detector
from .base import StackEstimator
from .stream import Reservoir, streamed_matrices


class ArtefactDetector(OutlierMixin, StackEstimator):
    """Tell covariances ``(N, p, p)`` that hold an artefact, or no data, from clean ones.

    It learns, with no labels, a robust centre and how much each direction varies about it. The
    threshold comes from the tail of the training matrices' held-out scores, without their gross
    artefacts, so it assumes no law. Fitting sets ``center_``, on the independent ``channels_``, and
    ``offset_``. It does not look at a channel that was dead in training.

    Args:
        false_alarm_rate: the share of new clean matrices that it flags.
        half_life: in ``partial_fit``, the number of later matrices that halve one's weight. By
            default nothing is forgotten.
        device: compute there.

    Example:
        >>> from torch_ellip.sklearn import ArtefactDetector
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> ArtefactDetector().fit(C).predict(torch.stack([C.mean(0), 50 * C[0]]))
        array([ 1, -1])
    """

    offset_: float

    def __init__(
        self,
        false_alarm_rate: float = 0.01,
        *,
        half_life: float | None = None,
        device: Device = None,
    ) -> None:
        self.false_alarm_rate = false_alarm_rate
        self.half_life = half_life
        self.device = device

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        model = fit_detector(self._on_device(X), sample_weight, self.false_alarm_rate)
        matrices, weights, _ = streamed_matrices(X, sample_weight, None)
        self._reservoir = Reservoir.after_fit(matrices, weights, self.half_life)
        self._store(model)
        return self

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add matrices to the stream. Until it has four, all that hold data pass."""
        matrices, weights, _ = streamed_matrices(X, sample_weight, getattr(self, "p_", None))
        if not (len(matrices) or hasattr(self, "p_")):
            nothing = 1e-100 * np.eye(matrices.shape[-1], dtype=np.result_type(matrices, float))
            self._store(fit_detector(nothing[None], None, self.false_alarm_rate, 1))
        if len(matrices):
            reservoir = self.__dict__.setdefault("_reservoir", Reservoir(matrices))
            reservoir.add(matrices, weights, self.half_life)
            if reservoir.is_due:
                matrices, weights = reservoir.sample()
                self._store(
                    fit_detector(self._on_device(matrices), weights, self.false_alarm_rate, 1)
                )
        return self

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Near 0 for a usual matrix, lower for an artefact, and −∞ for no data."""
        model, X = self._model(Detector, X)
        return model.score_samples(X).numpy(force=True)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """``score_samples`` less ``offset_``, which is negative for an artefact."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """+1 for a clean matrix, and −1 for an artefact or no data."""
        return np.where(self.decision_function(X) >= 0, 1, -1)
