"""scikit-learn estimators: NumPy in and out, shaped as pyriemann's. Needs the ``sklearn`` extra."""

from .covariance import Covariances, EllipticalCovariance
from .discriminant import WishartDiscriminantAnalysis
from .mixture import WishartMixture

__all__ = ["Covariances", "EllipticalCovariance", "WishartDiscriminantAnalysis", "WishartMixture"]
