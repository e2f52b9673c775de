"""Matrices as samples: each pass is a matrix-vector product with the K×p² data."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ..._arrays import require_square
from ...errors import InputError
from ...linalg.basics import (
    congruence,
    diagonal,
    factor_logdet,
    field_view,
    hermitian,
    identity_like,
    real_entries,
    shrink,
    trace,
)
from ...linalg.defects import rounding_tolerance
from ...linalg.factor import cholesky
from ...linalg.rows import combine_rows, dot_rows
from .base import Frame, Samples, View, inverse_or_zero, joined, total
from .matrix_checks import matrix_defects


class MatrixSamples(Samples):
    event_dims = 2
    # A pass makes no temporary of the data's size, so blocks can fill the last level of cache.
    block_factor = 4

    @staticmethod
    def check_shape(shape: tuple[int, ...], name: str) -> None:
        require_square(shape, name)
        if len(shape) < 3:
            raise InputError(
                f"{name} must have shape (..., K, p, p); got {shape}. For one matrix, pass "
                f"{name}[None]."
            )

    def defects(self, trusted: bool) -> Tensor | None:
        tolerance = None if trusted else rounding_tolerance(self.stored_dtype)
        statuses = None
        for span, block in zip(self.spans, self.blocks()):
            hidden = None if self.hidden is None else self.hidden[:, span]
            if (found := matrix_defects(block, tolerance, hidden)) is not None:
                if statuses is None:
                    statuses = found.new_zeros(self.size, self.count)
                statuses[:, span] = found
        return statuses

    def moments(self, free_location: bool, trimmed: bool) -> tuple[None, Tensor]:
        pairs = self.weighted_blocks(self.shares())
        if trimmed:
            pairs = ((x, w * inverse_or_zero(trace(x)).unsqueeze(1)) for x, w in pairs)
        return None, self._total(pairs)

    def log_determinants(self) -> Tensor:
        def of_block(block: Tensor, span: slice) -> Tensor:
            if self.hidden is not None:
                block = block + self.hidden[:, span, None, None] * identity_like(block)
            return factor_logdet(cholesky(block))

        return joined(map(of_block, self.blocks(), self.spans), self.count)

    def _total(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        entries = total(combine_rows(weights, real_entries(block)) for block, weights in pairs)
        return field_view(self.ranks.sum(entries), self.c == 2).view(-1, self.p, self.p)

    def sum(self, weights: Tensor, frame: Frame | None = None) -> Tensor:
        return self._total(self.weighted_blocks(weights))

    def powers(self, origin: Tensor | None) -> Iterable[Tensor]:
        return (diagonal(x).mT.clamp_min(0) for x in self.blocks())

    def squared_norms(self, frame: Frame) -> Tensor:
        return joined((real_entries(block).square().sum(-1) for block in self.blocks()), self.count)

    def view(self, frame: Frame, shrinkage: Tensor | None = None) -> View:
        precision = _shrunk(frame.whitener.mH.bmm(frame.whitener), shrinkage)
        entries = real_entries(precision if self.c == 1 else 2 * precision).unsqueeze(1)
        forms = joined((dot_rows(entries, real_entries(x)) for x in self.blocks()), self.count)
        return MatrixView(self, frame.whitener, shrinkage, forms.squeeze(1))


def _shrunk(x: Tensor, shrinkage: Tensor | None) -> Tensor:
    """Shrinking is linear and self-adjoint, so one matrix is shrunk in place of all the samples."""
    return x if shrinkage is None else shrink(x, shrinkage.view(-1))


class MatrixView(NamedTuple):
    samples: MatrixSamples
    whitener: Tensor
    shrinkage: Tensor | None
    forms: Tensor

    def scatter(self, weights: Tensor) -> Tensor:
        raw = _shrunk(self.samples.sum(weights), self.shrinkage)
        return hermitian(congruence(self.whitener, raw))
