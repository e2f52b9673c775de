"""Families: functions of a quadratic form q and the real dimension d, and nothing else."""

from .base import DensityGenerator, Family
from .beta_prime import BetaPrime
from .kotz import Gaussian, GeneralizedGaussian, Kotz, Weibull
from .student import StudentT
from .weights import Huber, Maronna, Tyler

__all__ = [
    "BetaPrime",
    "DensityGenerator",
    "Family",
    "Gaussian",
    "GeneralizedGaussian",
    "Huber",
    "Kotz",
    "Maronna",
    "StudentT",
    "Tyler",
    "Weibull",
]
