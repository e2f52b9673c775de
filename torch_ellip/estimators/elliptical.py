"""M-estimators of location and scatter."""

from typing import Any

from ..families import Family, Gaussian
from ..families.base import Parameter
from ..fitting.batch import Request, as_batch
from ..fitting.engine import eager, fit
from ..fitting.samples import VectorSamples
from ..fitting.settings import Settings
from .fields import Fields
from .results import EllipticalFit
from .shrinkage import with_chosen_shrinkage


@eager
def elliptical_fit(request: Request, settings: Settings) -> EllipticalFit:
    batch = with_chosen_shrinkage(as_batch(request, settings))
    return EllipticalFit(**Fields(batch, fit(batch)).of_vectors())


def fit_elliptical(
    X: Any,
    family: Family = Gaussian(),
    location: Any = "joint",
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
) -> EllipticalFit:
    """Maronna's M-estimator: μ = Σᵢ u₁(tᵢ)·xᵢ / Σᵢ u₁(tᵢ), Σ = mean u₂(tᵢ)·(xᵢ−μ)(xᵢ−μ)ᴴ.

    Args:
        X: ``(..., n, p)``, one sample per row.
        family: a density generator, for its maximum likelihood estimate; or ``Tyler()``,
            ``Huber()`` or ``Maronna(u1, u2)``, which take only ``method="auto"``.
        location: "joint" to estimate it, "mean" for the sample mean, or its known value: a number
            or ``(..., p)``.
        init: a starting scatter, a (location, scatter) pair, or an earlier fit.

    The other arguments and the errors are those of ``fit_wishart``.
    """
    settings = Settings(
        method, tol, max_iter, on_failure, keep_history, progress, device, process_group
    )
    request = Request(VectorSamples, "X", X, family, 1.0, location, sample_weight, shrinkage, init)
    return elliptical_fit(request, settings)
