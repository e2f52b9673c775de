"""Each channel's own scale, so that a shrinkage toward the identity has no units."""

from typing import Any

import torch
from torch import Tensor

from ..fitting.batch import Batch, Rows
from ..fitting.chunks import chunks, load_samples, merged
from ..fitting.samples import Samples
from ..fitting.samples.base import inverse_or_zero, joined, total
from ..solver.loop import choose

_MOST_STEPS, _SETTLED = 30, 0.05
# A channel is stale if it is exactly 0 in more than this share of the samples.
_STALE = 0.5
# Variances within this factor of each other are taken to be in one unit.
_SAME_UNIT = 1e6


def _channel_means(samples: Samples, blocks: Any, weights: Tensor) -> Tensor:
    pairs = zip(blocks, samples.parts(weights))
    return samples.ranks.sum(total((x * w.unsqueeze(1)).sum(-1) for x, w in pairs))


def _variances(samples: Samples, centre: Tensor | None, located: bool) -> Tensor:
    """Up to a factor, those of Tyler's estimate among diagonal scatters."""
    share = samples.shares()
    seen = _channel_means(samples, [samples.presence()] * len(samples.spans), share)

    def estimate(weights: Tensor) -> tuple[Any, Tensor]:
        origin = samples.middle(share * weights.clamp_min(1e-300).sqrt()) if located else centre
        found = _channel_means(samples, samples.powers(origin), share * weights)
        return origin, found * inverse_or_zero(seen)

    origin, variances = estimate(torch.ones_like(share))
    going = torch.ones(samples.size, dtype=torch.bool, device=samples.device)
    for _ in range(_MOST_STEPS):
        inverse = inverse_or_zero(variances).unsqueeze(-1)
        sizes = joined(((x * inverse).mean(1) for x in samples.powers(origin)), samples.count)
        moved = estimate(inverse_or_zero(sizes))
        change = (moved[1] / variances).detach().log().nan_to_num(0, 0, 0)
        origin, variances = choose(going, moved, (origin, variances))
        if not (going := going & (change.abs().amax(-1) > _SETTLED)).any():
            break
    return variances


def _log_scales(samples: Samples, centre: Tensor | None, located: bool) -> tuple[Tensor, Tensor]:
    """And the stale channels. Those may wake up, so they get at least their peers' median."""
    variances, share = _variances(samples, centre, located), samples.shares()
    still = ((x == 0) & samples.presence() for x in samples.powers(None))
    stale = (_channel_means(samples, still, share) > _STALE) | ~(variances > 0)
    if stale.any():
        own, others = variances.unsqueeze(-1), variances.unsqueeze(-2)
        live = ~stale.unsqueeze(-2)
        alike = live & (others < _SAME_UNIT * own) & (own < _SAME_UNIT * others)
        peers = torch.where(alike.any(-1, keepdim=True) | (own > 0), alike, live)
        usual = others.where(peers, torch.nan).nanmedian(-1).values.nan_to_num(0)
        variances = torch.where(stale, variances.maximum(usual), variances)
    return variances.where((variances > 0) & variances.isfinite(), 1).log() / 2, stale


def _finite_samples(batch: Batch, data: Any, rows: Rows) -> Samples:
    """The fit will name a sample that is not finite, which must not reach the gradient here."""
    samples = load_samples(batch, data, rows)
    faults = samples.defects(trusted=True)
    if not batch.ranks.max(torch.tensor(int(faults is not None), device=batch.device)):
        return samples
    weights = samples.shares() if faults is None else samples.shares() * (faults == 0)
    return load_samples(batch, data, rows._replace(sample_weight=weights))


def with_units(batch: Batch) -> Batch:
    """The batch on standard channels. The units' product is 1, which keeps determinants."""
    if not batch.size:
        return batch
    parts = [
        _log_scales(_finite_samples(batch, data, rows), rows.centre, batch.location != "known")
        for data, rows, _ in chunks(batch, None)
    ]
    logs, stale = merged(None, None, parts, batch.home)
    logs, rows = batch.request.structure.units(logs), batch.rows
    units = (logs - logs.mean(-1, keepdim=True)).exp()
    column = units.repeat_interleave(batch.c, -1).unsqueeze(-1)
    return batch.with_rows(
        units=units,
        stale=stale,
        centre=None if rows.centre is None else rows.centre / column,
        origin=None if rows.origin is None else rows.origin / column.detach(),
        whitener=None if rows.whitener is None else rows.whitener * units.detach().unsqueeze(-2),
    )
