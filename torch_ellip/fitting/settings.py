"""The options that say how to solve, and not what."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..errors import InputError, require_choice

_BUDGETS = {"auto": 3000, "cg": 5000, "adam": 20000}


@functools.cache
def arguments_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


class Settings(NamedTuple):
    method: str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    on_failure: str = "raise"
    keep_history: bool = False
    progress: bool = False
    device: Any = None
    process_group: Any = None
    # For matrices that this package computed: they need only be finite, and may be zero.
    trusted: bool = False
    # Keep the whitener and the forms, and the weights and the location in double precision.
    exact: bool = False
    # Only the whitener gets a gradient, which spares a layer a pass over the data.
    lean: bool = False
    # The arguments of the function that the user called, which an error may advise.
    arguments: frozenset[str] = frozenset()

    def check(self) -> None:
        require_choice("method", self.method, tuple(_BUDGETS))
        require_choice("on_failure", self.on_failure, ("raise", "mask"))
        if self.tol is not None and not 0 <= self.tol < 1:
            raise InputError(f"tol is a relative error, in [0, 1); got {self.tol}.")
        limit = self.max_iter
        if limit is not None and not (isinstance(limit, numbers.Integral) and limit >= 1):
            raise InputError(f"max_iter must be a positive integer; got {limit!r}.")

    def tolerance(self, dtype: torch.dtype) -> float:
        if self.tol is not None:
            return self.tol
        if dtype in (torch.float32, torch.complex64):
            return 1e-5
        return 1e-6 if self.method == "adam" else 1e-8

    @property
    def budget(self) -> int:
        return self.max_iter or _BUDGETS[self.method]

    def for_pilot(self) -> "Settings":
        """For a fit that only prepares another, which reports its failures."""
        quiet = self._replace(on_failure="mask", keep_history=False, progress=False)
        return quiet._replace(method="auto", exact=True, lean=False)
