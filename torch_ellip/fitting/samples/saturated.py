"""Matrices whose every direction has a bounded influence, however loud or dead it is.

In the frame of an estimate, a matrix A stands for R = (I + κ·p·A / tr A)⁻¹. Its eigenvalues lie in
(0, 1], and only the mean eigenvalue of A sets their scale, so A may have any rank. The centre is
where the mean of R / tr R is a multiple of I.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ...linalg.basics import (
    frobenius_inner,
    gram,
    hermitian,
    hermitian_congruence,
    identity_like,
    shrink,
    trace,
)
from ...linalg.factor import whitener
from ...linalg.fusion import fused
from .base import Frame, Samples, View, total
from .matrices import MatrixSamples

# A larger κ resists a loud direction better, and a dead one worse. This one makes them alike.
_KAPPA = 1.5


def shape_and_size(x: Tensor, frame: Tensor) -> tuple[Tensor, Tensor]:
    """The whitened matrix over its mean eigenvalue, and that mean."""
    whitened = hermitian_congruence(frame, x)
    size = trace(whitened) / x.shape[-1]
    return whitened / size.masked_fill(size == 0, 1)[..., None, None], size


def _inverse(x: Tensor) -> Tensor:
    return gram(whitener(x))


class Terms(NamedTuple):
    """Of each matrix: R times its weight, that weight, its size, and tr(shape²)/p."""

    resolvents: Tensor
    weights: Tensor
    sizes: Tensor
    spreads: Tensor


@fused(2, 2, 0)
def _terms(x: Tensor, frame: Tensor, share: Tensor) -> tuple[Tensor, ...]:
    shape, size = shape_and_size(x, frame)
    resolvent = _inverse(identity_like(shape).add(shape, alpha=_KAPPA))
    weight = share / trace(resolvent)
    spread = frobenius_inner(shape, shape) / x.shape[-1]
    return resolvent * weight[..., None, None], weight, size, spread


def terms(x: Tensor, frame: Tensor, share: Tensor) -> Terms:
    """For matrices, each with the whitener of its set."""
    return Terms(*_terms(x, frame, share))


@fused(2, 0)
def odds(resolvents: Tensor, weights: Tensor) -> Tensor:
    """Where a plain step leads, from the sums of ``Terms``. For equal matrices, it is exact."""
    return _inverse(hermitian(resolvents) / weights[..., None, None]) - identity_like(resolvents)


def shrunk_blocks(samples: Samples, amount: Tensor | None) -> Iterator[Tensor]:
    return (x if amount is None else shrink(x, amount) for x in samples.blocks())


class SaturatedMatrices(MatrixSamples):
    has_kernel = False
    # A pass writes a matrix for each one that it reads.
    block_factor = 2

    def view(self, frame: Frame, shrinkage: Tensor | None = None) -> View:
        return SaturatedView(self, frame.whitener, shrinkage, super().view(frame, shrinkage).forms)


class SaturatedView(NamedTuple):
    samples: SaturatedMatrices
    whitener: Tensor
    shrinkage: Tensor | None
    forms: Tensor

    def scatter(self, weights: Tensor) -> Tensor:
        """``weights`` are Tyler's, which divide each sample by its size."""
        samples, resolvents, mass = self.samples, [], []
        for block, share in zip(
            shrunk_blocks(samples, self.shrinkage), samples.parts(weights * self.forms)
        ):
            found = terms(block, self.whitener.unsqueeze(-3), share)
            resolvents.append(found.resolvents.sum(1))
            mass.append(found.weights.sum(1))
        return odds(samples.ranks.sum(total(resolvents)), samples.ranks.sum(total(mass)))
