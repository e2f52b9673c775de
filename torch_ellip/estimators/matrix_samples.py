"""Matrices as samples: each pass is a matrix-vector product with the K×p² data."""

import torch
from torch import Tensor

from ..linalg.basics import (
    congruence,
    diagonal,
    factor_logdet,
    field_view,
    hermitian,
    identity_like,
    real_entries,
    trace,
)
from ..linalg.defects import rounding_tolerance
from ..linalg.factor import cholesky
from ..linalg.rows import combine_rows, dot_rows
from .matrix_checks import looks_sound, matrix_statuses
from .samples import Frame, Samples, View, joined, total


class MatrixSamples(Samples):
    event_dims = 2
    # A pass makes no temporary of the data's size, so blocks can fill the last level of cache.
    block_factor = 4
    _batched = (*Samples._batched, "_traces")
    _traces: Tensor | None = None

    def defects(self, trusted: bool) -> Tensor | None:
        tolerance = None if trusted else rounding_tolerance(self.stored_dtype)
        statuses = None
        traces = torch.empty(self.size, self.count, dtype=torch.float64, device=self.device)
        for span, block in zip(self.spans, self.blocks()):
            hidden = None if self.hidden is None else self.hidden[:, span]
            diagonals = diagonal(block).contiguous()
            traces[:, span] = diagonals.sum(-1)
            if hidden is not None:
                diagonals = diagonals + hidden.unsqueeze(-1)
            if not looks_sound(block, diagonals, tolerance, self.scratch):
                if statuses is None:
                    statuses = torch.zeros_like(traces, dtype=torch.uint8)
                found = matrix_statuses(block, tolerance)
                statuses[:, span] = found if hidden is None else found * ~hidden
        self._traces = traces
        return statuses

    def traces(self) -> Tensor:
        if self._traces is None or (torch.is_grad_enabled() and self._requires_grad()):
            return joined(map(trace, self.blocks()), self.count)
        return self._traces

    def _requires_grad(self) -> bool:
        return getattr(self._pieces[0], "requires_grad", False)

    def log_determinants(self) -> Tensor:
        """NaN for a matrix that is not positive definite, and 0 for one that is hidden."""

        def of_block(block: Tensor, span: slice) -> Tensor:
            if self.hidden is not None:
                block = block + self.hidden[:, span, None, None] * identity_like(block)
            return factor_logdet(cholesky(block))

        return joined(map(of_block, self.blocks(), self.spans), self.count)

    def sum(self, weights: Tensor, frame: Frame | None = None) -> Tensor:
        entries = total(
            combine_rows(w, real_entries(block)) for block, w in self.weighted_blocks(weights)
        )
        return field_view(self.ranks.sum(entries), self.c == 2).view(-1, self.p, self.p)

    def inner_products(self, matrix: Tensor) -> Tensor:
        """tr(matrix·S) for each sample."""
        entries = real_entries(matrix).unsqueeze(1)
        parts = (dot_rows(entries, real_entries(block)) for block in self.blocks())
        return joined(parts, self.count).squeeze(1)

    def squared_norms(self, view: View) -> Tensor:
        return joined((real_entries(block).square().sum(-1) for block in self.blocks()), self.count)

    def view(self, frame: Frame) -> View:
        return _MatrixView(self, frame.whitener)


class _MatrixView:
    def __init__(self, samples: MatrixSamples, whitener: Tensor) -> None:
        self.samples, self.whitener = samples, whitener
        self.forms = samples.inner_products(whitener.mH.bmm(whitener))

    def traces(self) -> Tensor:
        return self.samples.traces()

    def scatter(self, weights: Tensor) -> Tensor:
        return hermitian(congruence(self.whitener, self.samples.sum(weights)))
