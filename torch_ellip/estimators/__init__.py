"""Batched, differentiable estimators."""

from .compound import fit_compound_gaussian
from .elliptical import fit_elliptical
from .results import CompoundGaussianFit, EllipticalFit, WindowFit, WishartFit
from .windows import fit_windows
from .wishart import fit_wishart

__all__ = [
    "CompoundGaussianFit",
    "EllipticalFit",
    "WindowFit",
    "WishartFit",
    "fit_compound_gaussian",
    "fit_elliptical",
    "fit_windows",
    "fit_wishart",
]
