"""The maximum likelihood centre of elliptical Wishart matrices."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import as_companion, require_square
from ..errors import InputError
from ..families import DensityGenerator, Gaussian
from ..families.base import Parameter, above, require_density
from .driver import Column, Job
from .matrix_samples import MatrixSamples
from .pipeline import Guess, Outputs, estimate
from .problem import Problem, Settings
from .results import WishartFit


class WishartJob(Job):
    name = "S"
    kind = MatrixSamples

    def __init__(self, n: Any, family: DensityGenerator, settings: Settings) -> None:
        super().__init__(settings)
        self.n, self.family = n, family

    def check_shape(self, shape: tuple[int, ...]) -> None:
        require_square(shape, "S")
        if len(shape) < 3:
            raise InputError(
                f"S must have shape (..., K, p, p); got {shape}. For one matrix, pass S[None]."
            )

    def add_columns(self) -> None:
        require_density(self.family, "fit_wishart", known=False).coordinates()
        if self.n is None:
            self.family.for_field(self.c, torch.tensor(torch.inf, device=self.home))
            return
        n = as_companion(above(self.n, 0, "n", "positive"), "n", torch.float64, self.home)
        self.columns["n"] = Column(n)
        self.family.for_field(self.c, n * (self.c * self.p))

    def event_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"scatter": (self.p, self.p), "weights": (self.count,)}
        shapes |= {"count": ()} | ({"scale_variance": ()} if self._estimated() else {})
        return shapes | ({"n": ()} if self.n is None else {})

    def _estimated(self) -> tuple[str, ...]:
        return ("n",) * (self.n is None) + self.family.unknowns()

    def estimate(self, problem: Problem, guess: Guess, rows: dict[str, Tensor]) -> Outputs:
        count = problem.samples.effective_count().detach().squeeze(-1)
        return estimate(problem, guess, self.settings, self.tracked) | {"count": count}

    def fit(self, S: Any, sample_weight: Any, shrinkage: Any, init: Any = None) -> WishartFit:
        fields = self.run(S, sample_weight, shrinkage, init)
        if self.n is not None:
            fields["n"] = self.columns["n"].values.to(self.dtype.to_real()).expand(self.batch)
        fields.setdefault("scale_variance", None)
        return WishartFit(center=fields.pop("scatter"), estimated=self._estimated(), **fields)


def fit_wishart(
    S: Any,
    n: Parameter | None,
    family: DensityGenerator = Gaussian(),
    *,
    sample_weight: Any = None,
    shrinkage: Parameter | str = 0.0,
    init: Any = None,
    method: str = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    keep_history: bool = False,
    progress: bool = False,
    device: Any = None,
    process_group: Any = None,
) -> WishartFit:
    """The maximum likelihood centre: the root of Σ = Σₖ u(qₖ)·Sₖ / (nK), qₖ = c·tr(Σ⁻¹Sₖ).

    Leading dimensions are independent problems, against which every other argument broadcasts.
    The result is differentiable in the data, the weights, the shrinkage, n and the family.

    Args:
        S: ``(..., K, p, p)``, each a sum of n outer products: n times a sample covariance.
            A matrix may be singular if their sum is not.
        n: the degrees of freedom, or None to estimate them.
        family: a density generator. Parameters that are None are estimated.
        sample_weight: ``(..., K)``, non-negative. A sample of weight 0 may hold anything.
        shrinkage: ρ in [0, 1], or "auto". Each sample becomes (1−ρ)·S + ρ·tr(S)/p·I.
        init: a starting matrix, or an earlier fit.
        method: "auto" is the fastest; "cg" and "adam" descend the autograd loss on the manifold.
        tol: the relative error to stop at. By default 1e-8 (1e-6 for "adam"), and 1e-5 for
            single precision.
        max_iter: the most iterations for a problem.
        on_failure: "raise", or "mask" to flag failed problems in ``fit.converged``. They hold
            NaN, or the last iterate if only the iterations ran out.
        keep_history: record the residuals in ``fit.history``.
        progress: show a progress bar.
        device: compute there, a block at a time. Results return to the data's device.
        process_group: a ``torch.distributed`` group whose ranks each hold some of the K samples.

    Raises:
        InputError: if the data cannot be fitted.
        ConvergenceError: if a problem does not converge.
    """
    settings = Settings(
        method, tol, max_iter, on_failure, keep_history, progress, device, process_group
    )
    return WishartJob(n, family, settings).fit(S, sample_weight, shrinkage, init)
