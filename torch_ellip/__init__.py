"""Robust, batched, differentiable covariance estimation on Riemannian manifolds."""

from . import detection, diagnostics, linalg, manifolds, models, nn, optim, structures
from .distributions import CompoundGaussian, Elliptical, EllipticalWishart
from .errors import ConvergenceError, EllipError, InputError
from .estimators import (
    CenterFit,
    CompoundGaussianFit,
    EllipticalFit,
    WindowFit,
    WishartFit,
    fit_center,
    fit_compound_gaussian,
    fit_elliptical,
    fit_windows,
    fit_wishart,
)
from .families import (
    BetaPrime,
    DensityGenerator,
    Gaussian,
    GeneralizedGaussian,
    Huber,
    Kotz,
    Maronna,
    StudentT,
    Tyler,
    Weibull,
)
from .fitting.failures import Status

__version__ = "0.2.0"

__all__ = [
    "BetaPrime",
    "CenterFit",
    "CompoundGaussian",
    "CompoundGaussianFit",
    "ConvergenceError",
    "DensityGenerator",
    "EllipError",
    "Elliptical",
    "EllipticalFit",
    "EllipticalWishart",
    "Gaussian",
    "GeneralizedGaussian",
    "Huber",
    "InputError",
    "Kotz",
    "Maronna",
    "Status",
    "StudentT",
    "Tyler",
    "Weibull",
    "WindowFit",
    "WishartFit",
    "detection",
    "diagnostics",
    "fit_center",
    "fit_compound_gaussian",
    "fit_elliptical",
    "fit_windows",
    "fit_wishart",
    "linalg",
    "manifolds",
    "models",
    "nn",
    "optim",
    "structures",
]
