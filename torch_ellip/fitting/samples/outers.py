"""Short vectors by their outer products, which make each pass a product with one vector.

This serves devices with no kernels, where whitening each sample writes several times the data.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...linalg.basics import (
    field_size,
    field_view,
    gram,
    hermitian,
    hermitian_congruence,
    real_entries,
    real_product,
    real_view,
    shrink,
    vectorize,
)
from ...solver.collective import Ranks

LARGEST_OUTER = 4


def outer_products(rows: Tensor) -> Tensor:
    """``vectorize`` of each x·xᴴ."""
    parts = [real_product(rows, rows)]
    scaled = rows[..., :-1] * 2**0.5
    for i in range(rows.shape[-1] - 1):
        parts.append(real_view(scaled[..., i, None] * rows[..., i + 1 :].conj()))
    return torch.cat(parts, -1)


@functools.cache
def _packing(p: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """From ``real_entries`` to ``vectorize``. Its transpose leads back."""
    with torch.inference_mode(False):
        units = torch.eye((1 + dtype.is_complex) * p * p, dtype=torch.float64, device=device)
        return vectorize(hermitian(field_view(units, dtype.is_complex).view(-1, p, p)))


class OuterView(NamedTuple):
    outers: Tensor
    ranks: Ranks
    whitener: Tensor
    shrinkage: Tensor | None
    forms: Tensor

    def scatter(self, weights: Tensor) -> Tensor:
        frame = self.whitener
        packed = self.ranks.sum(weights.unsqueeze(1).bmm(self.outers))
        entries = packed @ _packing(frame.shape[-1], frame.dtype, frame.device).T
        pairs = entries.view(*frame.shape, -1)
        raw = torch.view_as_complex(pairs) if frame.is_complex() else pairs[..., 0]
        raw = raw if self.shrinkage is None else shrink(raw, self.shrinkage.view(-1))
        return hermitian_congruence(frame, raw)


def outer_view(outers: Tensor, ranks: Ranks, frame: Tensor, amount: Tensor | None) -> OuterView:
    precision = gram(frame) if amount is None else shrink(gram(frame), amount.view(-1))
    packing = field_size(frame) * _packing(frame.shape[-1], frame.dtype, frame.device)
    forms = outers.bmm((real_entries(precision) @ packing).unsqueeze(-1)).squeeze(-1)
    return OuterView(outers, ranks, frame, amount, forms)
