"""Normalized log-densities from their sufficient statistics. Everything here is float64."""

import math

import torch
from torch import Tensor

from ..families import DensityGenerator


def bartlett_shapes(n: Tensor, p: int, c: int) -> Tensor:
    """The gamma shapes of the squared diagonal of Bartlett's factor, on a new last axis."""
    return c / 2 * (n.unsqueeze(-1) - torch.arange(p, dtype=n.dtype, device=n.device))


def determinant_power(n: Tensor, p: int, c: int) -> Tensor:
    """The exponent of det S in the density."""
    return c / 2 * (n - p + 1) - 1


def _radial_constant(family: DensityGenerator, d: Tensor, c: int) -> Tensor:
    return d / 2 * math.log(c) + (d / 2).lgamma() - family.law(d).log_normalizer()


def wishart_constant(family: DensityGenerator, n: Tensor, p: int, c: int) -> Tensor:
    log_gamma = bartlett_shapes(n, p, c).lgamma().sum(-1) + c * p * (p - 1) / 4 * math.log(math.pi)
    return _radial_constant(family, c * p * n, c) - log_gamma


def vector_constant(family: DensityGenerator, d: Tensor, c: int) -> Tensor:
    return _radial_constant(family, d, c) - d / 2 * math.log(math.pi)
