"""scikit-learn estimators: NumPy in and out, shaped as pyriemann's. Needs the ``sklearn`` extra."""

from .covariance import Covariances
from .detector import ArtefactDetector
from .discriminant import CovarianceClassifier, WishartDiscriminantAnalysis
from .mixture import WishartMixture
from .recenter import Recenter
from .table import EllipticalCovariance
from .tangent import TangentSpace

__all__ = [
    "ArtefactDetector",
    "CovarianceClassifier",
    "Covariances",
    "EllipticalCovariance",
    "Recenter",
    "TangentSpace",
    "WishartDiscriminantAnalysis",
    "WishartMixture",
]
