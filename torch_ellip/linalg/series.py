"""The exponential of large matrices from a few products, far cheaper than LAPACK's eigh."""

import math

import torch
from torch import Tensor

from .basics import add_identity, can_branch, real_entries, trace

# Below this size a kernel decomposes the matrices, however few they are.
_LEAST_SIZE = 24
# Taylor's series reaches rounding at this norm, by degree 6 in single and 12 in double precision.
_RADIUS = 0.25
# Beyond this norm the factor exp(mean eigenvalue) could underflow while the rest overflows.
_LARGEST_NORM = 32.0


def applies(x: Tensor) -> bool:
    return can_branch(x) and x.shape[-1] >= _LEAST_SIZE


def exponential(x: Tensor) -> Tensor | None:
    """exp of Hermitian matrices by scaling and squaring, or None if their norm is too large."""
    p = x.shape[-1]
    flat = x.reshape(-1, p, p)
    mean = trace(flat.detach()) / p
    centred = add_identity(flat, -mean)
    square = torch.bmm(centred, centred)
    norm = float(torch.linalg.vector_norm(real_entries(square.detach()), dim=-1).max()) ** 0.5
    if not norm <= _LARGEST_NORM:
        return None
    halvings = math.ceil(math.log2(max(norm / _RADIUS, 1)))

    def pair(k: int) -> Tensor:
        """The terms of degree k and k + 1, over the term of degree k − 1."""
        return torch.add(centred, square, alpha=0.5**halvings / (k + 1))

    # Carrying exp − I keeps a small matrix accurate through the squarings that a large one needs.
    degree = 12 if torch.finfo(x.dtype).eps < 1e-10 else 6
    excess = pair(degree - 1)
    for k in range(degree - 3, 0, -2):
        excess = pair(k).baddbmm_(square, excess, alpha=0.25**halvings / ((k + 1) * (k + 2)))
    excess = excess * 0.5**halvings
    for _ in range(halvings):
        excess = torch.baddbmm(excess, excess, excess, beta=2)
    scale = mean.exp()
    return add_identity(excess * scale[:, None, None], scale).view(x.shape)
