"""A structure says which scatters are allowed, and how to move among them."""

from .base import Structure
from .dense import Dense
from .factor import Factor
from .kronecker import Kronecker
from .low_rank import LowRank
from .persymmetric import Persymmetric
from .toeplitz import Toeplitz

__all__ = ["Dense", "Factor", "Kronecker", "LowRank", "Persymmetric", "Structure", "Toeplitz"]
