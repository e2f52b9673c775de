"""Constraints on a scatter, for a fit's ``structure``. Each lets it do with fewer samples."""

from .fitting.structures import Factor, Kronecker, LowRank, Persymmetric, Toeplitz

__all__ = ["Factor", "Kronecker", "LowRank", "Persymmetric", "Toeplitz"]
