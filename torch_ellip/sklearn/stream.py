"""A stream in constant memory: a weighted sample that stands for all of it.

A running average of robust weights would keep the errors of its first steps, and could not tell a
burst from a change. A fit to the sample is as robust as a fit to a batch.
"""

import math
from numbers import Real
from typing import Any, Self

import numpy as np

from ..errors import InputError
from ..models.inputs import with_data

# A sample holds at most this many numbers, and this many matrices or rows.
_NUMBERS, _MATRICES, _ROWS = 2**20, 2**10, 2**15
# With forgetting it holds this many half-lives, and at least this many matrices, or rows a channel.
_HALF_LIVES, _FEWEST_MATRICES, _ROWS_A_CHANNEL = 3, 32, 8
# A fit is due when this share of the weight is new, and this many items unless the stream is young.
_NEW_SHARE, _NEW_ITEMS = 0.1, 8
_REPEATS = 4
_GOLDEN = (math.sqrt(5) - 1) / 2


def _decay_rate(half_life: float | None) -> float:
    if half_life is not None and not (isinstance(half_life, Real) and half_life >= 4):
        raise InputError(f"half_life must be None, or 4 samples or more; got {half_life!r}.")
    return math.log(2) / (half_life or math.inf)


def _capacity(shape: tuple[int, ...], half_life: float | None) -> int:
    most, least = (
        (_MATRICES, _FEWEST_MATRICES) if len(shape) == 2 else (_ROWS, _ROWS_A_CHANNEL * shape[0])
    )
    life = math.log(2) / rate if (rate := _decay_rate(half_life)) else math.inf
    wanted = min(most, _NUMBERS // math.prod(shape), _HALF_LIVES * life)
    return max(least, math.ceil(wanted))


class Reservoir:
    """Priority sampling (Duffield, Lund and Thorup, 2007), whose weighted sums are unbiased.

    An item's priority is its weight over a uniform number, here from the golden-ratio sequence, so
    that a stream always gives the same answer. Weights are in logs, and grow as old ones are
    forgotten.
    """

    def __init__(self, like: np.ndarray) -> None:
        self.items = np.zeros((0, *like.shape[1:]), like.dtype)
        self.latest = self.items
        self.weights, self.priorities = np.zeros(0), np.zeros(0)
        # The highest priority that was turned away.
        self.threshold = -math.inf
        self.seen, self.clock = 0, 0.0
        # The items that are not yet forgotten, and those since the last fit.
        self.total, self.new = 0.0, 0

    @classmethod
    def after_fit(cls, items: np.ndarray, weights: np.ndarray, half_life: float | None) -> Self:
        """One from which a stream can go on. It takes its full size only if one does."""
        reservoir = cls(items)
        reservoir._make_room(min(len(items), _capacity(items.shape[1:], half_life)))
        reservoir._offer(items, weights, _decay_rate(half_life))
        reservoir.new = 0
        return reservoir

    def _make_room(self, capacity: int) -> None:
        if (more := capacity - len(self.items)) > 0:
            items = np.zeros((capacity, *self.items.shape[1:]), self.items.dtype)
            items[:-more], free = self.items, np.full(more, -np.inf)
            self.weights, self.priorities = (
                np.r_[x, free] for x in (self.weights, self.priorities)
            )
            self.items = items

    def add(self, items: np.ndarray, weights: np.ndarray, half_life: float | None) -> None:
        """``weights`` are positive."""
        if items.dtype.kind == "c" != self.items.dtype.kind:
            raise InputError("X is complex, but the stream so far was real. Start it again.")
        self._make_room(_capacity(items.shape[1:], half_life))
        self._offer(items, weights, _decay_rate(half_life))

    def _offer(self, items: np.ndarray, weights: np.ndarray, rate: float) -> None:
        steps = np.arange(1, len(items) + 1)
        logs, phases = np.log(weights) + self.clock + rate * steps, (self.seen + steps) * _GOLDEN
        priorities = logs - np.log(np.ceil(phases) - phases + 1e-12)
        self.seen, self.clock = self.seen + len(items), self.clock + rate * len(items)
        self.total = self.total * math.exp(-rate * len(items)) + np.exp(-rate * (steps - 1)).sum()
        self.new += len(items)

        (entering,) = np.nonzero(priorities > self.threshold)
        if count := len(entering):
            every = np.concatenate([self.priorities, priorities[entering]])
            leaving = (
                every.argmin(keepdims=True) if count == 1 else every.argpartition(count)[:count]
            )
            self.threshold = max(self.threshold, every[leaving].max())
            size = len(self.items)
            places, rows = (
                leaving[leaving < size],
                np.delete(entering, leaving[leaving >= size] - size),
            )
            self.items[places], self.weights[places] = items[rows], logs[rows]
            self.priorities[places] = priorities[rows]

    def without_dropouts(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Less the rows that go on repeating one value, on which a robust fit would collapse."""
        every = np.concatenate([self.latest, rows])
        self.latest, changes = every[-_REPEATS:], (every[1:] != every[:-1]).any(-1)
        runs = np.r_[np.full(_REPEATS, -1), 0, changes.cumsum()]
        live = (runs[_REPEATS:] != runs[:-_REPEATS])[len(every) - len(rows) : len(every)]
        return rows[live], weights[live]

    @property
    def is_due(self) -> bool:
        return self.new > 0 and self.new >= max(
            _NEW_SHARE * self.total, min(_NEW_ITEMS, self.total / 4)
        )

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """For a fit: the items, and weights under which they stand for the stream."""
        held, self.new = self.priorities > -np.inf, 0
        logs = np.maximum(self.weights[held], self.threshold)
        return self.items[held], np.exp(logs - logs.max())


def streamed_matrices(
    X: Any, sample_weight: Any, p: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The checked matrices that hold data, in their own precision, their weights and their rows."""
    inputs, weights = with_data(X, sample_weight, p)
    matrices = inputs.covariances.to(inputs.dtype)
    return matrices.numpy(force=True), weights.numpy(force=True), inputs.rows().numpy(force=True)
