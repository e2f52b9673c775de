"""Folds of a labelled training set, and the temperature that they choose."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import torch
from torch import Tensor

FOLDS = 8
# The most matrices to hold out, the fewest that a cap may leave, and the cap on the eigenvalues.
_HELD_OUT, _FEWEST_HELD_OUT, _EIGENVALUES = 1000, 64, 2**17
# The precision of the prior on the weights of blended scores.
_BLEND_PRECISION = 4.0


class Classes(NamedTuple):
    """Each matrix's label, and its place among the ``counts`` members of its class."""

    labels: Tensor
    places: Tensor
    counts: Tensor

    @classmethod
    def of(cls, labels: Tensor, counts: Tensor) -> "Classes":
        order, starts = labels.argsort(stable=True), counts.cumsum(0) - counts
        return cls(labels, order.argsort() - starts[labels], counts)

    @property
    def folds(self) -> Tensor:
        """Runs of consecutive members, so that a fold feels drift in time; −1 for a lone member."""
        counts = self.counts[self.labels]
        return (self.places * counts.clamp_max(FOLDS) // counts).masked_fill(counts < 2, -1)

    def _groups(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Classes of like size, their members in rows, and which of those are not padding."""
        order, starts = self.labels.argsort(stable=True), self.counts.cumsum(0) - self.counts
        octaves = (self.counts.max() / self.counts).log2().long() // 2
        for octave in octaves.unique():
            (own,) = (octaves == octave).nonzero(as_tuple=True)
            places = torch.arange(int(self.counts[own].max()), device=own.device)
            present = places < self.counts[own, None]
            yield own, order[(starts[own, None] + places) * present], present

    def centers(self, fit: Callable[[Tensor, Tensor], Tensor], weights: Tensor) -> Tensor:
        """``(..., classes, p, p)`` for weights ``(..., N)``, by ``fit(members, their weights)``."""
        groups = list(self._groups())
        found = [fit(members, weights[..., members] * present) for _, members, present in groups]
        return torch.cat(found, -3)[..., torch.cat([group[0] for group in groups]).argsort(), :, :]

    def sizes(self, weights: Tensor) -> Tensor:
        """``(..., classes)``: (Σw)²/Σw² for weights ``(..., N)``."""
        sums = weights.new_zeros(2, *weights.shape[:-1], len(self.counts))
        sums.index_add_(-1, self.labels, torch.stack([weights, weights.square()]))
        return sums[0].square() / sums[1]

    def held_out(self, p: int) -> Tensor:
        """Rows that have a fold: all of them, or enough that are spread over each class."""
        classes, counts = len(self.counts), self.counts[self.labels]
        most = max(_FEWEST_HELD_OUT, min(_HELD_OUT, _EIGENVALUES // (classes * p)))
        quota = -(-most // classes)
        # Each class begins elsewhere, so that all the folds are met.
        chosen = ((self.places + self.labels) * quota % counts < quota) & (counts > 1)
        (rows,) = chosen.nonzero(as_tuple=True)
        return rows[:: max(1, len(rows) // most)]


def _least(
    loss: Callable[[Tensor], Tensor], middle: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    """The minimum of each of several functions of one number, by ever finer grids."""
    grid = torch.linspace(-1, 1, 5, dtype=middle.dtype, device=middle.device).unsqueeze(-1)
    for _ in range(6):
        trials = middle + radius * grid
        value, best = loss(trials).min(0)
        middle, radius = trials.gather(0, best[None])[0], radius / 3
    return middle, value


class Calibration(NamedTuple):
    """Each candidate's temperature, the allowances that it takes, its log-loss and its logits."""

    temperatures: Tensor
    allowed: Tensor
    losses: Tensor
    logits: Tensor


def _targets(labels: Tensor, share: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The probabilities ``(classes, N)`` to aim for, and the classes' log frequencies."""
    frequencies = share.new_zeros(classes).index_add_(0, labels, share)
    # As in Platt's scaling, N correct answers do not justify certainty.
    doubt = (present := int(frequencies.count_nonzero())) / (len(labels) + present) / 2
    # A class with nothing held out is as likely as any other, so the scores must rule it out.
    frequencies = frequencies.masked_fill(frequencies == 0, 1 / present)
    frequencies = (frequencies / frequencies.sum()).unsqueeze(-1)
    targets = torch.nn.functional.one_hot(labels, classes).T * (1 - doubt) + doubt * frequencies
    return targets, frequencies.log()


def as_priors_say(labels: Tensor, share: Tensor, priors: Tensor) -> Tensor:
    """Shares under which each class counts as its prior says, however many matrices it has."""
    masses = torch.zeros_like(priors).index_add_(0, labels, share)
    found = share * (priors.clamp_min(1e-9) / masses)[labels]
    return found / found.sum()


def calibrated(
    scores: Tensor, labels: Tensor, share: Tensor, allowances: Tensor | None = None
) -> Calibration:
    """Of ``scores`` ``(candidates, N, classes)``, plus some multiple of ``allowances``."""
    share = share / share.sum()
    targets, offset = _targets(labels, share, scores.shape[-1])
    scores = (scores - scores.amax(-1, keepdim=True)).mT.contiguous()
    extra = None if allowances is None else allowances.mT.contiguous()

    def logits(log_temperature: Tensor, allowed: Tensor) -> Tensor:
        own = scores if extra is None else scores + allowed[..., None, None] * extra
        return own / log_temperature.exp()[..., None, None]

    def loss(log_temperature: Tensor, allowed: Tensor) -> Tensor:
        return (
            -((logits(log_temperature, allowed) + offset).log_softmax(-2) * targets).sum(-2) @ share
        )

    start = scores.abs().mean((-2, -1)).clamp_min(1e-12).log()
    allowed = torch.ones_like(start)
    found, losses = _least(lambda x: loss(x, allowed), start, 8.0)
    # With a class unseen, the best balance would be to turn it down.
    if extra is not None and len(labels.unique()) == len(offset):
        # However poor the scores, they must still count enough to be balanced.
        warm = torch.minimum(found, start)
        allowed, _ = _least(lambda x: loss(warm, x), allowed, 1.0)
        found, losses = _least(lambda x: loss(x, allowed), start, 8.0)
    return Calibration(found.exp(), allowed, losses, logits(found, allowed).mT)


def blend_weights(scores: Tensor, expected: Tensor, labels: Tensor, share: Tensor) -> Tensor:
    """The non-negative weights, near those ``expected``, of ``scores`` ``(..., N, classes)``."""
    offset = _targets(labels, share, scores.shape[-1])[1]
    right = torch.nn.functional.one_hot(labels, len(offset)).T
    own, rest, aims, counts, start = (
        x.numpy(force=True) for x in (scores.mT, offset, right, share * len(share), expected)
    )

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(rest + np.tensordot(weights, own, 1), 0)
        pull = _BLEND_PRECISION * (weights - start)
        value = pull @ (weights - start) / 2 - (aims * logs).sum(0) @ counts
        return value, pull + np.tensordot(own, (np.exp(logs) - aims) * counts)

    bounds = [(0, None)] * len(start)
    return share.new_tensor(scipy.optimize.minimize(loss, start, jac=True, bounds=bounds).x)
