"""Shrinkage of each eigenvalue, by cross-validation. Unlike the formulas, it holds at n = p."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fitting.samples import Frame, VectorSamples
from ..linalg.basics import hermitian, product, real_product, trace
from ..linalg.eigenpairs import TIED, eigenpairs

_FOLDS = 10


def _falling(values: Tensor) -> Tensor:
    """The nearest non-increasing sequence: the least, over starts, of the largest running mean."""
    places = torch.arange(values.shape[-1], device=values.device)
    # Summing from the small end keeps the small values' digits.
    sums = pad(values.flip(-1).cumsum(-1).flip(-1), (0, 1))
    lengths = places - places[:, None] + 1
    means = (sums[:, :-1, None] - sums[:, None, 1:]) / lengths.clamp_min(1)
    largest = means.masked_fill(lengths < 1, -torch.inf).flip(-1).cummax(-1).values.flip(-1)
    return largest.masked_fill(lengths < 1, torch.inf).amin(1)


def _pooled(variances: Tensor, values: Tensor) -> Tensor:
    """The directions of a null space have no order, so they share one variance."""
    null = values <= TIED * values[:, :1]
    mean = (variances * null).sum(-1, keepdim=True) / null.sum(-1, keepdim=True).clamp_min(1)
    return torch.where(null, mean, variances)


def _folds(samples: VectorSamples, firsts: Tensor) -> Tensor:
    """By each sample's place among those that count, over all ranks. Twins share a fold."""
    is_first = firsts == torch.arange(samples.count, device=samples.device)
    counted, ranks = ((samples.shares() > 0) & is_first).long(), samples.ranks
    later = torch.arange(ranks.size, device=samples.device) > ranks.rank
    before = ranks.sum(counted.sum(-1, keepdim=True) * later)[:, ranks.rank, None]
    return (before + counted.cumsum(-1).gather(-1, firsts)) % _FOLDS


def nonlinear_scatter(
    samples: VectorSamples,
    mass: Tensor,
    scatter: Tensor,
    located: bool,
    unseen: Tensor,
    firsts: Tensor,
) -> Tensor:
    """``scatter``'s eigenvectors, with the variances that held-out samples show at each rank.

    ``scatter`` is the sum of the samples under ``mass``, plus what gaps leave ``unseen``.
    """
    folds, variances = _folds(samples, firsts), scatter.real.new_zeros(scatter.shape[:-1])
    for fold in range(_FOLDS):
        held, rest = mass * (folds == fold), mass * (folds != fold)
        frame = Frame(scatter, samples.middle(rest) if located else None)
        share = samples.mean((folds == fold).double()).unsqueeze(-1)
        values, vectors = eigenpairs(samples.sum(rest, frame) + unseen * (1 - share))
        shown = product(samples.sum(held, frame) + unseen * share, vectors)
        variances = variances + _pooled(real_product(vectors, shown).sum(-2), values)
    values, vectors = eigenpairs(scatter)
    variances = _pooled(_falling(variances), values)
    variances = variances * (trace(scatter) / variances.sum(-1)).unsqueeze(-1)
    return hermitian(product(vectors * variances.unsqueeze(-2), vectors.mH))
