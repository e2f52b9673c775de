"""A chunk of estimation problems, and the options that say how to solve them."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..families import Family
from ..linalg.basics import real_entries
from .samples import Frame, Samples, View

# Weights are evaluated no nearer to q = 0, where some are infinite. Its square is still a float.
SMALLEST_FORM = 1e-140
# The ``collapsing`` factor that explains why a problem is unsolved, and the one that abandons it.
SUSPECT, HOPELESS = 1e8, 1e40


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
    # Only the whitener gets a gradient, which spares a layer a pass over the data.
    lean: bool = False

    def tolerance(self, dtype: torch.dtype) -> float:
        if self.tol is not None:
            return self.tol
        if torch.finfo(dtype).eps > 1e-10:
            return 1e-5
        return 1e-6 if self.method == "adam" else 1e-8

    @property
    def budget(self) -> int:
        return self.max_iter or {"auto": 3000, "cg": 5000, "adam": 20000}[self.method]


class Problem(NamedTuple):
    """Per-problem values have shape ``(B, 1)``, and shared ones shape ``()``.

    Shrinkage replaces each sample S by (1−ρ)·S + ρ·tr(S)/p·I. The problem then stays a
    likelihood, on samples of full rank, and no family needs a case of its own.
    """

    samples: Samples
    family: Family
    n: Tensor | None
    shrinkage: Tensor | None = None
    free_location: bool = False
    # The weighted mean of log det S, if n is to be estimated.
    mean_logdet: Tensor | None = None

    @property
    def d(self) -> Tensor:
        assert self.n is not None
        return self.n * (self.samples.c * self.samples.p)

    def select(self, index: Tensor) -> Self:
        def rows(value: Any) -> Any:
            return value.index_select(0, index) if getattr(value, "ndim", 0) else value

        return self._replace(
            samples=self.samples.select(index),
            family=self.family.map(rows),
            n=rows(self.n),
            shrinkage=rows(self.shrinkage),
            mean_logdet=rows(self.mean_logdet),
        )

    def collapsing(self, forms: Tensor, factor: float) -> Tensor:
        """Where the scale has fallen so far that many samples lie ``factor`` beyond their law."""
        if not self.family.fixes_scale:
            return torch.zeros(len(forms), dtype=torch.bool, device=forms.device)
        far = forms > factor * self.family.typical(self.d)
        return self.samples.mean(far.to(forms.dtype)).squeeze(-1) > 0.2

    def shrunk_forms(self, whitener: Tensor, forms: Tensor, traces: Tensor) -> Tensor:
        assert self.shrinkage is not None
        mean_precision = real_entries(whitener).square().sum(-1, keepdim=True) / self.samples.p
        return torch.lerp(forms, traces * mean_precision, self.shrinkage)

    def forms(self, frame: Frame, view: View) -> Tensor:
        """q for each sample."""
        forms = view.forms
        if self.shrinkage is not None:
            forms = self.shrunk_forms(frame.whitener, forms, view.traces())
        return forms * 2 if self.samples.c == 2 else forms

    def scatter(self, frame: Frame, view: View, weights: Tensor) -> Tensor:
        """The whitened, weighted mean of the samples."""
        scatter = view.scatter(weights * self.samples.share)
        if self.shrinkage is None:
            return scatter
        power = self.shrinkage * self.samples.mean(weights * view.traces()) / self.samples.p
        target = frame.whitener @ frame.whitener.mH
        return scatter * (1 - self.shrinkage[..., None]) + power[..., None] * target


class Estimate(NamedTuple):
    frame: Frame
    forms: Tensor
    # Where Tyler's joint location is one of the samples.
    pinned: Tensor | None = None
