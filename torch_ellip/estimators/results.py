"""What the fits return."""

from dataclasses import dataclass
from math import nan
from typing import Any

import scipy.special
from torch import Tensor

from .._arrays import as_companion, as_weights, broadcast_shapes, double_dtype
from .._typing import ArrayLike
from ..distributions import CompoundGaussian, Elliptical, EllipticalWishart
from ..distributions.constraints import require_finite_vectors
from ..errors import InputError
from ..families import Family
from ..families.base import require_density
from ..fitting.failures import Status
from ..linalg.basics import field_size, squared_norm
from ..linalg.factor import whitener
from .median import weighted_median
from .recipe import Recipe


def _span(values: Tensor) -> str:
    values = values.detach().double()
    values = values[values.isfinite()]
    if not len(values):
        return "none"
    low, high = f"{values.min():.3g}", f"{values.max():.3g}"
    return low if low == high else f"{low} to {high}"


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How each problem ended.

    Attributes:
        converged: whether the problem was solved. Only ``on_failure="mask"`` returns a False.
        status: why not, as values of ``Status``.
        iterations: the iterations taken.
        residual: an estimate of the relative error, scale included.
    """

    converged: Tensor
    status: Tensor
    iterations: Tensor
    residual: Tensor

    def _model(self) -> str:
        raise NotImplementedError

    def _details(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        counts = self.status.flatten().bincount(minlength=1).tolist()
        failures = [f"{n} {Status(i).name.lower()}" for i, n in enumerate(counts) if i and n]
        batch = f", batch {tuple(self.status.shape)}" if self.status.ndim else ""
        lines = [
            f"{type(self).__name__}: {self._model()}{batch}",
            f"converged   {', '.join([f'{counts[0]} of {sum(counts)}', *failures])}",
            f"iterations  {_span(self.iterations)}",
            f"residual    {_span(self.residual)}",
            *self._details(),
        ]
        return "\n  ".join(lines)


def _matrix(matrix: Tensor) -> str:
    return f"{matrix.shape[-1]}×{matrix.shape[-1]} {str(matrix.dtype).removeprefix('torch.')}"


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Report):
    """What every fit of a family holds, beside its ``Report``. All have the batch's shape.

    Attributes:
        weights: each sample's weight u(q), without its ``sample_weight``; 0 if it took no part.
        family: the family, with each estimated parameter filled in as a float64 tensor.
        shrinkage: the amount used.
        rank: that of a ``LowRank`` or ``Factor`` structure, given or chosen.
        history: with ``keep_history``, the residual at each iteration, then NaN.
    """

    weights: Tensor
    family: Family
    shrinkage: Tensor
    rank: Tensor | None
    history: Tensor | None

    def _details(self) -> list[str]:
        lines = [f"weights     {_span(self.weights)}"]
        return lines + [f"shrinkage   {_span(self.shrinkage)}"] * bool(self.shrinkage.any())


@dataclass(frozen=True, repr=False, eq=False)
class WishartFit(Fit):
    """What ``fit_wishart`` returns: the centre of each set, and the fields of a ``Fit``.

    Attributes:
        center: Σ, ``(..., p, p)``.
        n: the degrees of freedom, given or estimated.
        count: the effective number of matrices, (Σw)²/Σw².
        estimated: the names of the estimated parameters.
        scale_variance: if there are any, ``count`` times the variance of the centre's log scale.

    Example:
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> fit = te.fit_wishart(S, 10, te.StudentT(5))
        >>> fit.distribution().sample((5,)).shape
        torch.Size([5, 3, 3])
    """

    center: Tensor
    n: Tensor
    count: Tensor
    estimated: tuple[str, ...]
    scale_variance: Tensor | None

    def distribution(self) -> EllipticalWishart:
        """The fitted law. It needs n > p − 1."""
        return EllipticalWishart(self.n, self.center, require_density(self.family, "A law"))

    def _model(self) -> str:
        return f"{self.family}, n={_span(self.n)}, {_matrix(self.center)}"


@dataclass(frozen=True, repr=False, eq=False)
class CenterFit(Report):
    """The robust centre of each set, with a ``Report`` of how it was reached.

    Attributes:
        center: ``(..., p, p)``, on the scale of the matrices.
        sizes: ``(..., K)``, tr(center⁻¹·C)/p for each matrix; 0 if its weight was.
        count: the effective number of matrices, (Σw)²/Σw².
        shrinkage: the amount used.
        history: with ``keep_history``, the residual at each iteration, then NaN.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> C[7] *= 100
        >>> int(te.fit_center(C).sizes.argmax())
        7
    """

    center: Tensor
    sizes: Tensor
    count: Tensor
    shrinkage: Tensor
    history: Tensor | None
    # What the fitted matrices show to be usual, for ``outlier_p_values``.
    _misfits: Tensor
    _shares: Tensor
    # Those in which a chosen shrinkage acts.
    _units: Tensor | None

    def _model(self) -> str:
        return _matrix(self.center)

    def _details(self) -> list[str]:
        return [f"sizes       {_span(self.sizes)}"]


@dataclass(frozen=True, repr=False, eq=False)
class EllipticalFit(Fit):
    """What ``fit_elliptical`` returns: a location and a scatter, and the fields of a ``Fit``.

    Attributes:
        location: μ, ``(..., p)``.
        scatter: Σ, ``(..., p, p)``.
        count: the effective number of samples, (Σw)²/Σw².

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> te.fit_elliptical(X, te.Huber()).mahalanobis(X[:5]).shape
        torch.Size([5])
    """

    location: Tensor
    scatter: Tensor
    count: Tensor
    _recipe: Recipe
    # The median weight over all ranks, which no rank could find alone later.
    _shared_median: Tensor | None

    def distribution(self) -> Elliptical | CompoundGaussian:
        """The fitted law, for a family with a density."""
        return Elliptical(self.location, self.scatter, require_density(self.family, "A law"))

    def scaled_scatter(self, sample_weight: ArrayLike | None = None) -> Tensor:
        """The scatter in the data's units, also for a family that fixes no scale.

        The scale then gives the median sample a Gaussian's median distance, so that Gaussian data
        gets its covariance. Pass the fit's ``sample_weight``, if it had one.
        """
        if self.family.fixes_scale:
            return self.scatter
        return self.scatter * self._scale(sample_weight).unsqueeze(-1)

    def mahalanobis(self, X: ArrayLike) -> Tensor:
        """(x − μ)ᴴΣ⁻¹(x − μ) for rows ``(..., m, p)``, under the ``scaled_scatter``."""
        wide, p = double_dtype(self.scatter.dtype), self.scatter.shape[-1]
        rows = as_companion(X, "X", wide, self.scatter.device)
        if rows.ndim < 2 or rows.shape[-1] != p:
            raise InputError(f"X must have shape (..., m, {p}); got {tuple(rows.shape)}.")
        broadcast_shapes(X=rows.shape[:-2], fit=self.converged.shape)
        require_finite_vectors(rows, "X")
        whitened = (rows - self.location.unsqueeze(-2)) @ whitener(
            self.scaled_scatter().to(wide)
        ).mT
        return squared_norm(whitened).to(self.scatter.dtype.to_real())

    def _scale(self, sample_weight: Any = None) -> Tensor:
        p, c = self.scatter.shape[-1], field_size(self.scatter)
        middle = self._shared_median
        if middle is None:
            if sample_weight is not None:
                count, device = self.weights.shape[-1], self.weights.device
                sample_weight = as_weights(sample_weight, "sample_weight", count, device)
            middle = weighted_median(self.weights, sample_weight)
        median = p / middle - self._floor()
        return c * median / float(scipy.special.chdtri(c * p, 0.5))

    def _texture(self) -> Tensor:
        """The variance of the log textures, which the weights show if the family has no scale.

        It is 0 unless they vary clearly more than those of Gaussian samples.
        """
        if self.family.fixes_scale:
            return 0 * self.count
        p = self.scatter.shape[-1]
        regularized = p / self.weights.double().masked_fill(self.weights == 0, nan)
        # Rounding hides a distance far below ε.
        logs = (regularized - self._floor()).maximum(1e-6 * regularized).log()
        spread = (logs - logs.nanmean(-1, keepdim=True)).square().nanmean(-1)
        gaussian = float(scipy.special.polygamma(1, field_size(self.scatter) * p / 2))
        # Weights also make up for each sample's leverage.
        usual = gaussian / (1 - p / self.count).clamp_min(0.2)
        return (spread - usual).where(spread > usual * (1 + 6 * self.count.rsqrt()), 0)

    def _floor(self) -> Tensor | float:
        """The ε in the weights p/(t + ε)."""
        return 0.0

    def _model(self) -> str:
        return f"{self.family}, {_matrix(self.scatter)}"


@dataclass(frozen=True, repr=False, eq=False)
class CompoundGaussianFit(EllipticalFit):
    """An ``EllipticalFit`` whose scatter has determinant 1, with each sample's power.

    Attributes:
        textures: τ, ``(..., n)``.
        regularization: the ε used.
        collapsed: where the unregularized likelihood fell onto one sample.

    Example:
        >>> X = te.Elliptical(torch.zeros(4), torch.eye(4), te.StudentT(3)).sample((500,))
        >>> X[7] *= 1000
        >>> int(te.fit_compound_gaussian(X).textures.argmax())
        7
    """

    textures: Tensor
    regularization: Tensor
    collapsed: Tensor

    def distribution(self) -> CompoundGaussian:
        return CompoundGaussian(self.location, self.scatter, self.textures)

    def _floor(self) -> Tensor:
        return self.regularization.unsqueeze(-1)

    def _model(self) -> str:
        return f"ε={_span(self.regularization)}, {_matrix(self.scatter)}"

    def _details(self) -> list[str]:
        return [f"textures    {_span(self.textures)}", f"collapsed   {int(self.collapsed.sum())}"]


@dataclass(frozen=True, repr=False, eq=False)
class WindowFit(Report):
    """What ``fit_windows`` returns: each pixel's estimate, and a ``Report`` of its fit.

    Attributes:
        location: ``(H, W, p)``; None for an image of matrices.
        scatter: ``(H, W, p, p)``; the centre, for an image of matrices.
        mahalanobis: ``(H, W)``, each pixel's squared distance under its own window's fit.
        family, count, shrinkage: those of each window's fit.
        n: ``(H, W)``, for an image of matrices.

    Example:
        >>> te.fit_windows(torch.randn(20, 30, 3), 5).mahalanobis.shape
        torch.Size([20, 30])
    """

    location: Tensor | None
    scatter: Tensor
    mahalanobis: Tensor
    family: Family
    count: Tensor
    shrinkage: Tensor
    n: Tensor | None = None
    _recipe: Any = None
    _scales: Tensor | None = None
    _textures: Any = None

    def scaled_scatter(self) -> Tensor:
        """The scatter in the data's units, as in ``EllipticalFit``."""
        return self.scatter if self._scales is None else self.scatter * self._scales[..., None]

    def _texture(self) -> Tensor:
        return self._textures

    def _model(self) -> str:
        return _matrix(self.scatter)
