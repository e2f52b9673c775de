"""The errors that this package raises."""

from collections.abc import Sequence

from torch import Tensor


class EllipError(Exception):
    """Base class of this package's errors.

    Example:
        >>> issubclass(te.InputError, te.EllipError)
        True
    """


class InputError(EllipError, ValueError):
    """The data or an argument cannot be used. The message names the cause, place and remedy.

    Example:
        >>> te.fit_center(torch.full((5, 2, 2), torch.nan))
        Traceback (most recent call last):
        torch_ellip.errors.InputError: C[0] holds NaN or infinity. Repair it, ...
    """


class ConvergenceError(EllipError, RuntimeError):
    """An iteration ended before it reached its tolerance.

    Example:
        >>> te.fit_elliptical(torch.randn(20, 3), te.Tyler(), max_iter=1)
        Traceback (most recent call last):
        torch_ellip.errors.ConvergenceError: The fit of X did not converge: ...
    """


def subscript(name: str, index: Sequence[int]) -> str:
    """Write ``name[i, j]``, or ``name`` alone for an empty index."""
    return f"{name}{[int(i) for i in index]}" if len(index) else name


def first(name: str, flags: Tensor) -> str:
    """Name the first element at which ``flags`` is true."""
    return subscript(name, flags.nonzero()[0].tolist())


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
