"""Batched, differentiable estimators."""

from .center import fit_center
from .compound import fit_compound_gaussian
from .elliptical import fit_elliptical
from .results import CenterFit, CompoundGaussianFit, EllipticalFit, WindowFit, WishartFit
from .windows import fit_windows
from .wishart import fit_wishart

__all__ = [
    "CenterFit",
    "CompoundGaussianFit",
    "EllipticalFit",
    "WindowFit",
    "WishartFit",
    "fit_center",
    "fit_compound_gaussian",
    "fit_elliptical",
    "fit_windows",
    "fit_wishart",
]
