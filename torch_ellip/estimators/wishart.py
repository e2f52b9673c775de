"""The maximum likelihood centre of elliptical Wishart matrices."""

import math
from typing import Any

from .._typing import ArrayLike, Device, Group
from ..families import Family, Gaussian
from ..families.base import Parameter
from ..fitting.batch import Request, as_batch
from ..fitting.engine import eager, fit
from ..fitting.failures import is_lost
from ..fitting.samples import MatrixSamples
from ..fitting.settings import Settings, arguments_of
from ..fitting.solution import unknown_names
from ..fitting.structures import Dense, Structure
from .fields import Fields
from .results import Report, WishartFit
from .shrinkage import with_choices


def wishart_request(name: str, S: Any, n: Any, family: Family, **more: Any) -> Request:
    return Request(MatrixSamples, name, S, family, n, needs_density=True, **more)


@eager
def wishart_fit(request: Request, settings: Settings) -> WishartFit:
    batch = with_choices(as_batch(request, settings))
    solution = fit(batch)
    fields, names = Fields(batch, solution), unknown_names(batch)
    variance, count = solution.scale_variance, fields.given(batch.effective_count())
    if settings.on_failure == "mask":
        count = count.masked_fill(fields.shaped(is_lost(solution.verdicts)), math.nan)
    return WishartFit(
        **fields.common(),
        center=fields.scatter(solution.values.scatter),
        n=fields.real(fields.estimated("n")) if "n" in names else fields.given(batch.rows.n),
        count=count.detach() if batch.tracked else count,
        estimated=names,
        scale_variance=None if variance is None else fields.real(variance),
    )


def fit_wishart(
    S: ArrayLike,
    n: Parameter | None,
    family: Family = Gaussian(),
    *,
    sample_weight: ArrayLike | None = None,
    shrinkage: Parameter | str = 0.0,
    structure: Structure | None = None,
    init: ArrayLike | Report | None = None,
    method: str = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    keep_history: bool = False,
    progress: bool = False,
    device: Device = None,
    process_group: Group = None,
) -> WishartFit:
    """The maximum likelihood centre: the root of Σ = Σₖ u(qₖ)·Sₖ / (nK), qₖ = c·tr(Σ⁻¹Sₖ).

    Leading dimensions are independent problems, against which every other argument broadcasts.
    The result is differentiable in the data, the weights, the shrinkage, n and the family.

    Args:
        S: ``(..., K, p, p)``, each a sum of n outer products: n times a sample covariance.
            A matrix may be singular if their sum is not.
        n: the degrees of freedom, or None to estimate them.
        family: a density generator, whose parameters that are None are estimated. Or ``Tyler()``,
            for the shape alone, of determinant 1, whatever each matrix's size.
        sample_weight: ``(..., K)``, non-negative. A sample of weight 0 may hold anything.
        shrinkage: ρ in [0, 1]. Each sample becomes (1−ρ)·S + ρ·tr(S)/p·I. "auto" first brings the
            channels to one scale, and chooses the ρ that is best for the inverse.
        structure: a constraint on the result, from ``torch_ellip.structures``.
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

    Example:
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> fit = te.fit_wishart(S, 10, te.StudentT())
        >>> fit.center.shape, bool(3 < fit.family.nu < 8)
        (torch.Size([3, 3]), True)

    Reference:
        I. Ayadi, F. Bouchard and F. Pascal, "Elliptical Wishart distribution: maximum likelihood
        estimator from information geometry", ICASSP 2023.
    """
    settings = Settings(
        method,
        tol,
        max_iter,
        on_failure,
        keep_history,
        progress,
        device,
        process_group,
        arguments=arguments_of(fit_wishart),
    )
    request = wishart_request(
        "S",
        S,
        n,
        family,
        sample_weight=sample_weight,
        shrinkage=shrinkage,
        init=init,
        structure=structure or Dense(),
    )
    return wishart_fit(request, settings)
