"""Matrices as samples: each pass is a matrix-vector product with the K×p² data."""

import torch
from torch import Tensor

from ..linalg.basics import (
    congruence,
    factor_logdet,
    field_view,
    hermitian,
    identity_like,
    real_entries,
    trace,
)
from ..linalg.defects import asymmetry, correlation, excess_correlation, rounding_tolerance
from ..linalg.factor import cholesky, failed
from ..solver.failures import Status
from .samples import Frame, Samples, View, joined, total

# Up to this size a whole Cholesky factorization costs no more than the O(p²) checks.
_FACTORIZED_SIZE = 4


class MatrixSamples(Samples):
    event_dims = 2
    _batched = (*Samples._batched, "_traces")
    _traces: Tensor | None = None

    def _statuses(self, block: Tensor, traces: Tensor, trusted: bool) -> Tensor:
        statuses = torch.zeros_like(traces, dtype=torch.uint8)
        if not trusted:
            tolerance = rounding_tolerance(self.stored_dtype)
            unit = correlation(block)
            positive = (traces > 0) & (excess_correlation(unit) <= tolerance)
            if self.p <= _FACTORIZED_SIZE:
                positive &= ~failed(cholesky(unit + self.p * tolerance * identity_like(unit)))
            statuses.masked_fill_(~positive, Status.NOT_POSITIVE)
            statuses.masked_fill_(asymmetry(unit) > tolerance, Status.NOT_HERMITIAN)
        return statuses.masked_fill_(~real_entries(block).isfinite().all(-1), Status.NOT_FINITE)

    def _sound(self, block: Tensor, traces: Tensor, trusted: bool) -> bool:
        """``_statuses`` is all zero, found by reductions over the whole block, which are faster."""
        if trusted or not block.numel():
            return bool(block.sum().isfinite())
        tolerance = rounding_tolerance(self.stored_dtype)
        unit = correlation(block)
        worst = torch.maximum(asymmetry(unit, whole=True), excess_correlation(unit, whole=True))
        sound = (worst <= tolerance) & (traces.amin() > 0)
        if 2 < self.p <= _FACTORIZED_SIZE:
            unit.diagonal(0, -2, -1).add_(self.p * tolerance)
            sound &= cholesky(unit)[..., -1, -1].sum().isfinite()
        return bool(sound)

    def defects(self, trusted: bool) -> Tensor | None:
        statuses = None
        traces = torch.empty(self.size, self.count, dtype=torch.float64, device=self.device)
        for span, block in zip(self.spans, self.blocks()):
            traces[:, span] = own = trace(block)
            if self.hidden is not None:
                own = own.masked_fill(self.hidden[:, span], 1)
            if not self._sound(block, own, trusted):
                if statuses is None:
                    statuses = torch.zeros_like(traces, dtype=torch.uint8)
                statuses[:, span] = self._statuses(block, own, trusted)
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
        entries = total(w @ real_entries(block) for block, w in self.weighted_blocks(weights))
        return field_view(self.ranks.sum(entries), self.c == 2).view(-1, self.p, self.p)

    def squared_norms(self, view: View) -> Tensor:
        return joined((real_entries(block).square().sum(-1) for block in self.blocks()), self.count)

    def view(self, frame: Frame) -> View:
        return _MatrixView(self, frame.whitener)


class _MatrixView:
    def __init__(self, samples: MatrixSamples, whitener: Tensor) -> None:
        self.samples, self.whitener = samples, whitener
        precision = real_entries(whitener.mH @ whitener).unsqueeze(1)
        parts = (precision @ real_entries(block).mT for block in samples.blocks())
        self.forms = joined(parts, samples.count).squeeze(1)

    def traces(self) -> Tensor:
        return self.samples.traces()

    def scatter(self, weights: Tensor) -> Tensor:
        return hermitian(congruence(self.whitener, self.samples.sum(weights)))
