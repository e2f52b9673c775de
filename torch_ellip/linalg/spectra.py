"""Scalar functions of eigenvalues, with divided differences that stay accurate at ties."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .basics import can_branch, diagonal


def _pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    return values.unsqueeze(-1), values.unsqueeze(-2)


@dataclass(frozen=True)
class Spectrum:
    """A function f of the eigenvalues."""

    def outside(self, values: Tensor) -> Tensor | None:
        """Which matrices have an eigenvalue outside the domain; None if it is the whole line."""
        return None

    def value(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def weigh(self, x: Tensor, values: Tensor) -> Tensor:
        """x times (f(a) − f(b)) / (a − b), for each pair a, b of eigenvalues."""
        raise NotImplementedError


class Log(Spectrum):
    def outside(self, values: Tensor) -> Tensor | None:
        return ~(values.amin(-1) > 0)

    def value(self, values: Tensor) -> Tensor:
        return values.log()

    def weigh(self, x: Tensor, values: Tensor) -> Tensor:
        # Both terms see the same rounded ratio, so its error cancels.
        a, b = _pairs(values)
        ratio = a / b
        return x * ratio.log().div_(ratio - 1).nan_to_num_(1.0).div_(b)


class Exp(Spectrum):
    def value(self, values: Tensor) -> Tensor:
        return values.exp()

    def weigh(self, x: Tensor, values: Tensor) -> Tensor:
        a, b = _pairs(values)
        gap = (a - b).abs_().neg_()
        return x * gap.expm1().div_(gap).nan_to_num_(1.0).mul_(torch.maximum(a.exp(), b.exp()))


@dataclass(frozen=True)
class Power(Spectrum):
    """A kernel is traced for each number, so an exponent that varies is a tensor with no axes."""

    exponent: Any

    def outside(self, values: Tensor) -> Tensor:
        if not isinstance(self.exponent, float) or self.exponent < 0:
            return ~(values.amin(-1) > 0)
        rounding = 4 * values.shape[-1] * torch.finfo(values.dtype).eps * values.amax(-1)
        return ~(values.amin(-1) >= -rounding)

    def value(self, values: Tensor) -> Tensor:
        # Only rounding is clamped: an indefinite matrix must not pass for a valid one.
        return (
            values.clamp_min(0)
            .pow_(self.exponent)
            .masked_fill_(self.outside(values).unsqueeze(-1), torch.nan)
        )

    def weigh(self, x: Tensor, values: Tensor) -> Tensor:
        a, b = _pairs(values.clamp_min(0))
        if isinstance(self.exponent, float) and abs(self.exponent) == 0.5:
            a, b = a.sqrt(), b.sqrt()
            # In turn, since the product of the three divisors can underflow.
            return x / (a + b) if self.exponent > 0 else x / -a / b / (a + b)
        larger = torch.maximum(a, b)
        ratio = torch.minimum(a, b) / larger
        slope = (ratio.log() * self.exponent).expm1().div_(ratio - 1)
        slope = torch.where(slope.isnan(), self.exponent, slope)
        half = larger ** ((self.exponent - 1) / 2)
        return x * half * slope * half


@dataclass(frozen=True)
class Floor(Spectrum):
    """max(λ, threshold·mean|λ|)."""

    threshold: float

    def _floor(self, values: Tensor) -> Tensor:
        scale = values.abs().mean(-1, keepdim=True)
        # A zero matrix has no scale. This one is below any data, and its inverse is still finite.
        return scale.masked_fill(scale == 0, 1e-20) * self.threshold

    def value(self, values: Tensor) -> Tensor:
        return torch.maximum(values, self._floor(values))

    def weigh(self, x: Tensor, values: Tensor) -> Tensor:
        floor = self._floor(values)
        raised, low = torch.maximum(values, floor), values < floor
        slope = torch.sub(*_pairs(raised)) / torch.sub(*_pairs(values))
        slope = torch.where(slope.isnan(), (~low).to(slope.dtype).unsqueeze(-1), slope)
        # The floor itself moves with the trace.
        through_floor = (diagonal(x) * low).mean(-1, keepdim=True) * self.threshold
        return x * slope + torch.diag_embed(through_floor * values.sign())


@dataclass(frozen=True)
class FlooredLog(Spectrum):
    floor: Floor

    def value(self, values: Tensor) -> Tensor:
        return self.floor.value(values).log()

    def weigh(self, x: Tensor, values: Tensor) -> Tensor:
        raised = self.floor.value(values)
        x = Log().weigh(x, raised)
        if can_branch(x) and torch.equal(raised, values):
            return x
        return self.floor.weigh(x, values)
