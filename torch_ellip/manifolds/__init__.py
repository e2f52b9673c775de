"""geoopt manifolds for real and complex points."""

from .compound import CompoundGaussianManifold
from .elementwise import ComplexEuclidean, Positive
from .positive_definite import PositiveDefinite
from .stiefel import Stiefel
from .unit_determinant import UnitDeterminant
from .wishart import EllipticalWishartManifold

__all__ = [
    "ComplexEuclidean",
    "CompoundGaussianManifold",
    "EllipticalWishartManifold",
    "Positive",
    "PositiveDefinite",
    "Stiefel",
    "UnitDeterminant",
]
