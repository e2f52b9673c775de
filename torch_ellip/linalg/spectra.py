"""Scalar functions of eigenvalues, with divided differences that stay accurate at ties."""

import torch
from torch import Tensor


class Spectrum:
    """A function f of the eigenvalues."""

    def outside(self, values: Tensor) -> Tensor | None:
        """Which matrices have an eigenvalue outside the domain; None if it is the whole line."""
        return None

    def value(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def weigh(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """x times (f(a) − f(b)) / (a − b), for a column a and a row b of eigenvalues."""
        raise NotImplementedError


class Log(Spectrum):
    def outside(self, values: Tensor) -> Tensor | None:
        return ~(values.amin(-1) > 0)

    def value(self, values: Tensor) -> Tensor:
        return values.log()

    def weigh(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        # Both terms see the same rounded ratio, so its error cancels.
        ratio = a / b
        return x * ratio.log().div_(ratio - 1).nan_to_num_(1.0).div_(b)


class Exp(Spectrum):
    def value(self, values: Tensor) -> Tensor:
        return values.exp()

    def weigh(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        gap = (a - b).abs_().neg_()
        return x * gap.expm1().div_(gap).nan_to_num_(1.0).mul_(torch.maximum(a.exp(), b.exp()))


class Power(Spectrum):
    def __init__(self, exponent: float) -> None:
        self.exponent = exponent

    def outside(self, values: Tensor) -> Tensor:
        if self.exponent < 0:
            return ~(values.amin(-1) > 0)
        rounding = 4 * values.shape[-1] * torch.finfo(values.dtype).eps * values.amax(-1)
        return ~(values.amin(-1) >= -rounding)

    def value(self, values: Tensor) -> Tensor:
        # Only rounding is clamped: a matrix that is really indefinite must not pass for a valid one.
        return (
            values.clamp_min(0)
            .pow_(self.exponent)
            .masked_fill_(self.outside(values).unsqueeze(-1), torch.nan)
        )

    def weigh(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        a, b = a.clamp_min(0), b.clamp_min(0)
        if abs(self.exponent) == 0.5:
            a, b = a.sqrt(), b.sqrt()
            # In turn, since the product of the three divisors can underflow.
            return x / (a + b) if self.exponent > 0 else x / -a / b / (a + b)
        larger = torch.maximum(a, b)
        ratio = torch.minimum(a, b) / larger
        slope = (ratio.log() * self.exponent).expm1().div_(ratio - 1).nan_to_num_(self.exponent)
        half = larger ** ((self.exponent - 1) / 2)
        return x * half * slope * half


class Floor(Spectrum):
    def __init__(self, floor: float) -> None:
        self.floor = floor

    def value(self, values: Tensor) -> Tensor:
        return values.clamp_min(self.floor)

    def weigh(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        gap = a - b
        slope = (self.value(a) - self.value(b)) / gap
        return x * torch.where(gap == 0, (a > self.floor).to(a.dtype), slope)


class FlooredLog(Spectrum):
    def __init__(self, floor: float) -> None:
        self.inner, self.outer = Floor(floor), Log()

    def value(self, values: Tensor) -> Tensor:
        return self.inner.value(values).log()

    def weigh(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self.outer.weigh(self.inner.weigh(x, a, b), self.inner.value(a), self.inner.value(b))
