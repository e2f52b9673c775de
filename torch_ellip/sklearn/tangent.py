"""Covariances as features for any estimator."""

from typing import Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from .._typing import ArrayLike, Device
from ..linalg.basics import hermitian_dimension
from ..models.tangent import TangentMap, fit_tangent_map
from .base import StackEstimator


class TangentSpace(ClassNamePrefixFeaturesOutMixin, TransformerMixin, StackEstimator):
    """Covariances ``(N, p, p)`` to real vectors: the entries of log(W·C·Wᴴ).

    W whitens the robust centre, so a vector's norm is the affine-invariant distance from it, and no
    channel's unit matters. There are r(r+1)/2 features for r independent channels, or r² if they
    are complex, in the order of ``nn.Vectorize``. A matrix that holds no data gives 0.

    Fitting sets ``center_`` and ``whitener_``, both on the independent ``channels_``.

    Args:
        device: compute there.

    Example:
        >>> from torch_ellip.sklearn import TangentSpace
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> TangentSpace().fit_transform(C).shape
        (40, 6)

    Reference:
        A. Barachant, S. Bonnet, M. Congedo and C. Jutten, "Multiclass brain-computer interface
        classification by Riemannian geometry", IEEE Transactions on Biomedical Engineering, 2012.
    """

    def __init__(self, *, device: Device = None) -> None:
        self.device = device

    @property
    def _n_features_out(self) -> int:
        return hermitian_dimension(self._stored(TangentMap, "cpu").center)

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        self._store(fit_tangent_map(self._on_device(X), sample_weight))
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        model, X = self._model(TangentMap, X)
        return model.transform(X).numpy(force=True)

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The covariances, on all the channels, that have these features."""
        model, X = self._model(TangentMap, X)
        return model.inverse_transform(X).numpy(force=True)
