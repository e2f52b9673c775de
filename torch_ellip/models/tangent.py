"""Covariances as real vectors: the logarithms of the matrices that a centre whitens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import as_tensor
from ..errors import InputError, first
from ..linalg.basics import (
    add_identity,
    diagonal,
    hermitian_congruence,
    hermitian_dimension,
    known_hermitian,
    product,
    trace,
    unvectorize,
    vectorize,
)
from ..linalg.defects import correlation
from ..linalg.eigen import eigh
from ..linalg.functions import matrix_function
from ..linalg.fusion import fused
from ..linalg.spectra import Exp
from .inputs import model_inputs
from .spectral_scores import floored_log, without_null
from .subspace import Training, prepare_training


def aligned_whitener(center: Tensor, rank: int) -> Tensor:
    """The whitener that keeps each channel most like itself, whatever its unit.

    It is the inverse root of the correlation matrix, after scaling. A triangular whitener would
    turn each centre's frame another way, and the centre's own root depends on the channels' units.
    """
    values, vectors = eigh(correlation(center))
    values, kept = values.topk(rank)
    scales = diagonal(center).rsqrt().nan_to_num(posinf=0)
    return from_eigenpairs(values.rsqrt(), vectors[:, kept]) * scales


def _with_filling(x: Tensor, amount: float) -> Tensor:
    return add_identity(x, trace(x) * (amount / x.shape[-1])) if amount else x


def log_eigenpairs(x: Tensor, frame: Tensor, filling: float) -> tuple[Tensor, Tensor]:
    values, vectors = eigh(_with_filling(hermitian_congruence(frame, x), filling))
    return floored_log(values), vectors


def from_eigenpairs(values: Tensor, vectors: Tensor) -> Tensor:
    return known_hermitian(product(vectors * values.unsqueeze(-2), vectors.mH))


@fused(2, 2)
def logarithms(x: Tensor, frame: Tensor, filling: float) -> Tensor:
    logs, vectors = log_eigenpairs(x, frame, filling)
    return from_eigenpairs(without_null(logs), vectors)


def tangent_vectors(covariances: Tensor, frame: Tensor, filling: float) -> Tensor:
    return vectorize(logarithms(covariances, frame, filling))


class TangentMap(NamedTuple):
    """The tangent space at a robust centre.

    Attributes:
        p: the size of its input.
        channels: the independent channels, on which it works.
        center: the centre on those channels.
        whitener: W, with W·center·Wᴴ = I. The features of C are the entries of log(W·C·Wᴴ).
        mixing: the matrix that gives all the channels from ``channels``, if they differ.
        filling: the multiple of the centre, at a matrix's own size, that fills a null space.
    """

    p: int
    channels: Tensor
    center: Tensor
    whitener: Tensor
    mixing: Tensor | None
    filling: float

    def transform(self, X: Any) -> Tensor:
        """``(N, features)``, in the input's precision; 0 for no data."""
        inputs = model_inputs(X, self.p, self.channels, self.center)
        found = tangent_vectors(inputs.covariances, self.whitener, self.filling)
        return inputs.restored(found, 0.0).to(inputs.dtype.to_real())

    def inverse_transform(self, features: Any) -> Tensor:
        vectors, count = (
            as_tensor(features, "X").to(self.center.device),
            hermitian_dimension(self.center),
        )
        if vectors.shape[1:] != (count,) or vectors.is_complex():
            raise InputError(f"X must be real, of shape (N, {count}); got {tuple(vectors.shape)}.")
        if (bad := ~vectors.isfinite()).any():
            raise InputError(f"{first('X', bad)} is NaN or infinite. Repair it.")
        whitened = matrix_function(unvectorize(vectors.double(), self.center), Exp())
        factor = self.center @ self.whitener.mH
        factor = factor if self.mixing is None else self.mixing @ factor
        found = hermitian_congruence(factor, _with_filling(whitened, 1 / (1 + self.filling) - 1))
        return found.to(vectors.dtype.to_complex() if found.is_complex() else vectors.dtype)


def tangent_map(training: Training) -> TangentMap:
    center, channels = training.center(), training.channels
    frame = aligned_whitener(center, len(channels))
    return TangentMap(training.p, channels, center, frame, training.mixing, training.filling())


@torch.no_grad()
def fit_tangent_map(X: Any, sample_weight: Any = None) -> TangentMap:
    return tangent_map(prepare_training(X, sample_weight, 1))
