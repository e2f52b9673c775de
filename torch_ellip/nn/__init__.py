"""Layers for real symmetric and complex Hermitian positive definite matrices."""

from .batch_norm import WishartBatchNorm
from .bimap import BiMap
from .covariance import Covariance
from .discriminant import WishartDiscriminant
from .pool import WishartPool
from .spdnet import SPDNet
from .spectral import ExpEig, LogEig, ReEig, Vectorize

__all__ = [
    "BiMap",
    "Covariance",
    "ExpEig",
    "LogEig",
    "ReEig",
    "SPDNet",
    "Vectorize",
    "WishartBatchNorm",
    "WishartDiscriminant",
    "WishartPool",
]
