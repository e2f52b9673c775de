"""M-estimators of location and scatter."""

from .._arrays import as_tensor, as_weights, broadcast_shapes
from .._typing import ArrayLike, Device, Group
from ..errors import require_choice
from ..families import Family, Gaussian
from ..families.base import Parameter
from ..fitting.arguments import is_chosen
from ..fitting.batch import Request, as_batch
from ..fitting.engine import eager
from ..fitting.samples import VectorSamples
from ..fitting.samples.gaps import GappedVectors
from ..fitting.settings import Settings, arguments_of
from ..fitting.structures import Dense, Structure
from .collapse import fit_without_collapse
from .fields import Fields
from .held_out import has_few, reweighted_fit, with_held_out_tails
from .results import EllipticalFit, Report
from .shrinkage import with_choices


@eager
def elliptical_fit(request: Request, settings: Settings) -> EllipticalFit:
    batch = as_batch(request, settings)
    if is_chosen(request.shrinkage) and request.structure.is_dense and batch.size:
        batch, solution = reweighted_fit(batch)
    elif batch.family.unknowns() and has_few(batch).any():
        known, values = with_held_out_tails(batch)
        known, solution = fit_without_collapse(with_choices(known))
        solution = solution._replace(values=solution.values._replace(unknowns=values))
        batch = known._replace(family=batch.family)
    else:
        batch, solution = fit_without_collapse(with_choices(batch))
    return EllipticalFit(**Fields(batch, solution).of_vectors())


def with_nan_policy(
    request: Request, settings: Settings, nan_policy: str
) -> tuple[Request, Settings]:
    """For "omit", NaN is a gap, and a row of nothing else is left out."""
    require_choice("nan_policy", nan_policy, ("raise", "omit"))
    if nan_policy == "raise":
        return request, settings
    settings = settings._replace(arguments=settings.arguments - {"nan_policy"})
    data, weights = as_tensor(request.data, request.name), request.sample_weight
    VectorSamples.check_shape(tuple(data.shape), request.name)
    gaps = data.isnan()
    # Ranks must agree on the kind of samples, whatever their own shards hold.
    if settings.process_group is None and not gaps.any():
        return request, settings
    seen = ~gaps.all(-1)
    if weights is not None:
        weights = as_weights(weights, "sample_weight", seen.shape[-1], seen.device)
        broadcast_shapes(data=seen.shape[:-1], sample_weight=weights.shape[:-1])
    weights = seen if weights is None else weights * seen
    return request._replace(kind=GappedVectors, data=data, sample_weight=weights), settings


def fit_elliptical(
    X: ArrayLike,
    family: Family = Gaussian(),
    location: ArrayLike = "joint",
    *,
    sample_weight: ArrayLike | None = None,
    shrinkage: Parameter | str = 0.0,
    structure: Structure | None = None,
    nan_policy: str = "raise",
    init: ArrayLike | Report | None = None,
    method: str = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    keep_history: bool = False,
    progress: bool = False,
    device: Device = None,
    process_group: Group = None,
) -> EllipticalFit:
    """Maronna's M-estimator: μ = Σᵢ u₁(tᵢ)·xᵢ / Σᵢ u₁(tᵢ), Σ = mean u₂(tᵢ)·(xᵢ−μ)(xᵢ−μ)ᴴ.

    Args:
        X: ``(..., n, p)``, one sample per row.
        family: a density generator, for its maximum likelihood estimate; or ``Tyler()``,
            ``Huber()`` or ``Maronna(u1, u2)``, which take only ``method="auto"``.
        location: "joint" to estimate it, "mean" for the sample mean, or its known value: a number
            or ``(..., p)``.
        shrinkage: as in ``fit_wishart``, or "nonlinear" to correct each eigenvalue on its own.
            Under either rule, samples are weighed by the distances that they would have if left
            out. So are those that judge unknown tails, with fewer than 5·p samples.
        nan_policy: "omit" takes NaN for an entry that is missing at random, and fits by EM. Where
            the gaps leave the likelihood no maximum, the result is that of ``shrinkage="auto"``.
        init: a starting scatter, a (location, scatter) pair, or an earlier fit.

    The other arguments and the errors are those of ``fit_wishart``.

    Example:
        >>> X = torch.randn(1000, 49, 3, dtype=torch.complex64)  # 1,000 problems
        >>> te.fit_elliptical(X, te.Tyler(), location=0).scatter.shape
        torch.Size([1000, 3, 3])

    Reference:
        R. A. Maronna, "Robust M-estimators of multivariate location and scatter", Annals of
        Statistics, 1976.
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
        arguments=arguments_of(fit_elliptical),
    )
    request = Request(VectorSamples, "X", X, family, 1.0, location, sample_weight, shrinkage, init)
    request = request._replace(structure=structure or Dense())
    return elliptical_fit(*with_nan_policy(request, settings, nan_policy))
