"""Samples give quadratic forms, and weighted sums over all ranks."""

from .base import Frame, Samples, View, block_size
from .matrices import MatrixSamples
from .vectors import VectorSamples

__all__ = ["Frame", "MatrixSamples", "Samples", "VectorSamples", "View", "block_size"]
