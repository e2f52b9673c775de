"""The law of Q from log h alone."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..errors import InputError
from .law import RadialLaw

_NODES = 4097
_LOG_Q_RANGE = 600.0
# The integrand is cut where its logarithm has fallen by this much.
_NEGLIGIBLE = 45.0


def _interpolate(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    """Piecewise linear interpolation, with the nodes on the first axis and a batch behind it."""
    batch = known_x.shape[1:]
    shape = torch.broadcast_shapes(x.shape, batch)
    count = batch.numel()
    xs, ys = (known.reshape(-1, count).T.flatten() for known in (known_x, known_y))
    start = torch.arange(count, device=x.device).view(batch) * len(known_x)
    low, high = start.expand(shape), start + len(known_x) - 1
    for _ in range((len(known_x) - 2).bit_length()):
        middle = (low + high) // 2
        right = xs[middle] <= x
        low, high = torch.where(right, middle, low), torch.where(right, high, middle)
    fraction = (x - xs[low]) / (xs[high] - xs[low]).clamp_min(1e-300)
    return torch.lerp(ys[low], ys[high], fraction.clamp(0, 1))


class QuadratureLaw(RadialLaw):
    """The trapezoid rule in t, for log Q = peak + width·sinh(t).

    Centring on the peak resolves a spike at d = 100,000, and the sinh reaches far into heavy tails.
    """

    def __init__(
        self,
        log_h: Callable[[Tensor, Tensor], Tensor],
        weight: Callable[[Tensor, Tensor], Tensor],
        d: Tensor,
    ) -> None:
        self.log_h, self.weight, self.d = log_h, weight, d
        self.batch = torch.broadcast_shapes(log_h(d.new_ones(()), d).shape, d.shape)

    def _grid(self, start: float, stop: float, count: int) -> Tensor:
        grid = torch.linspace(start, stop, count, dtype=torch.float64, device=self.d.device)
        return grid.view(-1, *[1] * len(self.batch))

    def _log_integrand(self, x: Tensor, k: Tensor) -> Tensor:
        value = self.log_h(x.exp(), self.d) + k / 2 * x
        return value.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    @torch.no_grad()
    def _log_peak(self, k: Tensor) -> Tensor:
        x, radius = self.d.new_zeros((1, *self.batch)), _LOG_Q_RANGE
        grid = self._grid(-1, 1, 129)
        for _ in range(6):
            trials = x + radius * grid
            x = trials.gather(0, self._log_integrand(trials, k).argmax(0, keepdim=True))
            radius /= 64
        return x[0]

    def peak(self, k: Tensor) -> Tensor:
        return self._log_peak(k).exp()

    @torch.no_grad()
    def _nodes(self, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Nodes in log Q, the logarithms of their spacings, and whether the integral is finite."""
        peak = self._log_peak(k)
        top = self._log_integrand(peak, k)
        offsets = self._grid(-16, 7.1, 232).exp()
        ends, widths, finite = [], [], peak.abs() < _LOG_Q_RANGE - 1
        for sign in (-1, 1):
            x = (peak + sign * offsets).clamp(-_LOG_Q_RANGE, _LOG_Q_RANGE)
            drop, distance = top - self._log_integrand(x, k), (x - peak).abs()
            farthest = distance.amax(0)
            widths.append(torch.where(drop > 0.5, distance, farthest).amin(0))
            last = torch.where(drop < _NEGLIGIBLE, distance, 0).amax(0)
            ends.append(sign * torch.minimum(1.11 * last, farthest))
            finite = finite & (drop[-1] > _NEGLIGIBLE / 3)
        width = torch.minimum(*widths).clamp_min(1e-3 * torch.maximum(*widths))
        start, stop = (ends[0] / width).asinh(), (ends[1] / width).asinh()
        t = start + (stop - start) * self._grid(0, 1, _NODES)
        spacing = width * t.cosh() * (stop - start) / (_NODES - 1)
        return peak + width * t.sinh(), spacing.log(), finite

    @cached_property
    def _rule(self) -> tuple[Tensor, Tensor, Tensor]:
        """Nodes in log Q, their probabilities, and the log normalizer."""
        x, log_spacing, finite = self._nodes(self.d)
        if not finite.all():
            raise InputError(
                "h(q)·q^(d/2−1) has no finite integral, or tails that reach beyond q = exp(±600). "
                "Make h decay faster than q^(−d/2−0.05)."
            )
        log_mass = self._log_integrand(x, self.d) + log_spacing
        return x, log_mass.softmax(0), log_mass.logsumexp(0)

    def _mean(self, values: Tensor) -> Tensor:
        mass = self._rule[1]
        return (mass * values.masked_fill(mass == 0, 0)).sum(0)

    def log_normalizer(self) -> Tensor:
        return self._rule[2]

    def fisher(self) -> Tensor:
        q = self._rule[0].exp()
        return self._mean((q * self.weight(q, self.d) - self.d).square()) / (2 * self.d)

    def moment(self, order: float) -> Tensor:
        k = self.d + 2 * order
        x, log_spacing, finite = self._nodes(k)
        log_integral = (self._log_integrand(x, k) + log_spacing).logsumexp(0)
        return torch.where(finite, (log_integral - self.log_normalizer()).exp(), torch.inf)

    def mean_log(self) -> Tensor:
        return self._mean(self._rule[0])

    def mean_log_h(self) -> Tensor:
        return self._mean(self.log_h(self._rule[0].exp(), self.d))

    def rsample(self, shape: torch.Size) -> Tensor:
        x, mass, _ = self._rule
        uniform = torch.rand(shape, dtype=torch.float64, device=x.device)
        return _interpolate(uniform, mass.cumsum(0) - mass / 2, x).exp()

    def survival(self, q: Tensor) -> Tensor:
        x, mass, _ = self._rule
        return _interpolate(q.log(), x, mass.flip(0).cumsum(0).flip(0) - mass / 2)
