"""Clustering of covariances."""

from typing import Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils import check_random_state

from .._arrays import as_tensor
from .._typing import ArrayLike, Device
from ..families import DensityGenerator
from ..models import Mixture, fit_mixture
from .base import StackEstimator
from .families import FamilyEstimator, as_family


class WishartMixture(ClusterMixin, FamilyEstimator, StackEstimator):
    """Cluster sample covariances ``(N, p, p)``, real or complex.

    The arguments are those of ``torch_ellip.models.fit_mixture``, with ``random_state`` for its
    seed, and ``device`` to compute on. Fitting sets ``labels_``, and each field of ``Mixture`` with
    a trailing underscore.

    Example:
        >>> from torch_ellip.sklearn import WishartMixture
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> y = np.arange(40) % 2
        >>> C[y == 1, 0, 0] *= 9
        >>> np.bincount(WishartMixture(2, random_state=0).fit_predict(C))
        array([20, 20])
    """

    def __init__(
        self,
        n_components: int = 2,
        n: float | None = None,
        family: DensityGenerator | str | None = None,
        *,
        hard: bool = False,
        n_init: int = 8,
        tol: float = 1e-4,
        max_iter: int = 1000,
        random_state: int | np.random.RandomState | None = None,
        device: Device = None,
    ) -> None:
        self.n_components = n_components
        self.n = n
        self.family = family
        self.hard = hard
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.device = device

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """A matrix of weight 0 is not looked at, and gets the label −1."""
        X = self._on_device(X)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        model = fit_mixture(
            X,
            self.n_components,
            self.n,
            as_family(self.family),
            hard=self.hard,
            n_init=self.n_init,
            sample_weight=sample_weight,
            tol=self.tol,
            max_iter=self.max_iter,
            seed=seed,
        )
        self._store(model)
        used = (
            slice(None)
            if sample_weight is None
            else np.flatnonzero(as_tensor(sample_weight, "").numpy(force=True))
        )
        self.labels_ = np.full(len(X), -1)
        self.labels_[used] = self.predict(X[used])
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """A matrix that holds no data gets the label −1."""
        model, X = self._model(Mixture, X)
        return model.labels(X).numpy(force=True)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        model, X = self._model(Mixture, X)
        return model.logits(X).softmax(-1).numpy(force=True)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Each matrix's log-density; low for outliers."""
        model, X = self._model(Mixture, X)
        return model.score_samples(X).numpy(force=True)

    def score(self, X: ArrayLike, y: ArrayLike | None = None) -> float:
        """The mean log-density. Singular matrices, which have none, take no part."""
        scores = self.score_samples(X)
        return float(scores[np.isfinite(scores)].mean())

    def bic(self, X: ArrayLike) -> float:
        """The Bayesian information criterion; lower is better."""
        model, X = self._model(Mixture, X)
        return model.bic(X)
