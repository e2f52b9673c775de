"""The built-in families' weights. Families call them on tensors, and kernels compile them."""

from typing import Any, NamedTuple

GAUSSIAN, STUDENT, KOTZ, HUBER, TYLER, TEXTURED, BETA_PRIME = range(7)


class Formula(NamedTuple):
    """A family as a kernel knows it: its kind, and what its function takes after q and d."""

    kind: int
    parameters: tuple[Any, ...] = ()


def student(q: Any, d: Any, nu: Any) -> Any:
    return (nu + d) / (nu + q)


def beta_prime(q: Any, d: Any, a: Any, b: Any) -> Any:
    return (d - 2 * a) / q + 2 * (a + b) / (b * d / a + q)


def kotz(q: Any, d: Any, a: Any, b: Any, log_r: Any) -> Any:
    # r and q^b can overflow apart.
    return 2 * (b * (b * q.log() + log_r).exp() - (a - 1)) / q


def huber(q: Any, d: Any, corner: Any, consistency: Any) -> Any:
    return corner / (consistency * q.clamp_min(corner))


def huber_location(q: Any, d: Any, corner: Any) -> Any:
    return (corner / q.clamp_min(corner)).sqrt()


def tyler(q: Any, d: Any) -> Any:
    return d / q


def tyler_location(q: Any, d: Any) -> Any:
    return (d / q).sqrt()


def textured(q: Any, d: Any, floor: Any) -> Any:
    return d / (q + floor)
