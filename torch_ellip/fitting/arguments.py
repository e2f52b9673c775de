"""Checks and conversions of the arguments that all fits take."""

import math
from typing import Any

import torch
from torch import Tensor

from .._arrays import as_companion
from ..distributions.constraints import require_finite_vectors
from ..errors import InputError, first
from ..families.base import Parameter
from ..linalg.basics import real_view
from ..linalg.defects import factorize
from ..linalg.factor import invert_lower


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def is_chosen(shrinkage: Any) -> bool:
    return isinstance(shrinkage, str) and shrinkage in ("auto", "nonlinear")


def as_bounded(value: Any, name: str, upper: float, device: torch.device) -> Parameter:
    """A number or one per problem, between 0 and ``upper``."""
    if isinstance(value, str):
        raise InputError(f'{name} must be "auto" or a number; got {value!r}.')
    if isinstance(value, int | float) and 0 <= value <= upper and value < math.inf:
        return float(value)
    tensor = as_companion(value, name, torch.float64, device)
    bad = ~((tensor >= 0) & (tensor <= upper) & tensor.isfinite())
    if bad.any():
        raise InputError(f"{first(name, bad)} must be finite and lie in [0, {upper:g}].")
    return tensor


def as_location(value: Any, name: str, p: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A location as real columns ``(..., d, 1)``."""
    location = as_companion(value, name, dtype, device)
    if location.ndim and location.shape[-1] != p:
        raise InputError(f"{name} must be a number or (..., {p}); got {tuple(location.shape)}.")
    location = location.expand(*location.shape[:-1], p)
    require_finite_vectors(location, name)
    return real_view(location.contiguous()).unsqueeze(-1)


def as_guess(init: Any, p: int, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """``init`` is a matrix, a (location, scatter) pair, or an earlier fit."""
    location, scatter = None, getattr(init, "center", init)
    if hasattr(init, "converged") and hasattr(init, "location"):
        location, scatter = init.location, init.scatter
    elif isinstance(init, tuple) and len(init) == 2:
        location, scatter = init
    guess = {}
    if scatter is not None:
        scatter = as_companion(scatter, "init", dtype, device).detach()
        if scatter.shape[-2:] != (p, p):
            raise InputError(
                f"init must be a matrix (..., {p}, {p}), a (location, scatter) pair or an earlier "
                f"fit; got shape {tuple(scatter.shape)}."
            )
        guess["init"] = invert_lower(factorize(scatter, "init", True))
    if location is not None:
        guess["init location"] = as_location(location, "init", p, dtype, device).detach()
    return guess
