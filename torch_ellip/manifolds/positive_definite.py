"""Positive definite matrices, with any metric that congruence leaves unchanged."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import double_dtype
from .._geoopt import ManifoldTensor, size2shape
from ..linalg.basics import (
    add_identity,
    all_finite,
    congruence,
    diagonal,
    frobenius_inner,
    hermitian,
    product,
    real_entries,
    trace,
    traceless,
)
from ..linalg.defects import is_hermitian
from ..linalg.eigen import eigvalsh, is_spread
from ..linalg.factor import (
    checked_cholesky,
    cholesky,
    failed,
    invert_lower,
    refuse_failures,
)
from ..linalg.functions import decomposed_function, floor_eigenvalues, matrix_function
from ..linalg.spectra import Exp, Log, Power, Spectrum
from .base import BaseManifold, Verdict, verdict
from .frechet import frechet_mean

Weight = float | Tensor


def _matrix_axes(value: Tensor, keepdim: bool) -> Tensor:
    return value[..., None, None] if keepdim else value


def _color(factor: Tensor, whitened: Tensor) -> Tensor:
    return hermitian(congruence(factor, whitened))


class PositiveDefinite(BaseManifold):
    """Real symmetric or complex Hermitian positive definite matrices ``(..., p, p)``.

    The metric is the affine-invariant ⟨u, v⟩ = tr(x⁻¹·u·x⁻¹·v). Every check is relative: the
    ``atol`` that geoopt passes is ignored.
    """

    name = "PositiveDefinite"
    ndim = 2

    def metric_weights(self, x: Tensor) -> tuple[Weight, Weight] | None:
        """The weights of the traceless part and of the trace part; None if both are 1.

        They are α and α + pβ, which must never be formed from α and β: the sum cancels.
        """
        return None

    def _frame(self, x: Tensor) -> tuple[Tensor, Tensor]:
        factor = checked_cholesky(hermitian(x), "x")
        return factor, invert_lower(factor)

    def _whitened_inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        weights = self.metric_weights(x)
        if weights is None:
            return frobenius_inner(u, v)
        shape = frobenius_inner(traceless(u), traceless(v))
        return weights[0] * shape + weights[1] / x.shape[-1] * trace(u) * trace(v)

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        _, inverse = self._frame(x)
        u = congruence(inverse, u)
        v = u if v is None else congruence(inverse, v)
        return _matrix_axes(self._whitened_inner(x, u, v), keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        half = product(x, u)
        weights = self.metric_weights(x)
        if weights is not None:
            mean = trace(half) / x.shape[-1]
            shape = weights[0] * torch.ones_like(mean)
            half = add_identity(traceless(half) / shape[..., None, None], mean / weights[1])
        return hermitian(product(half, x))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.broadcast_tensors(hermitian(u), x)[0]

    def projx(self, x: Tensor) -> Tensor:
        """The Hermitian part, with its eigenvalues raised only if it is not positive definite."""
        x = hermitian(x).contiguous()
        outside = failed(cholesky(x.detach()))
        if not outside.any():
            return x
        floor = 8 * x.shape[-1] * torch.finfo(x.dtype).eps
        return torch.where(outside[..., None, None], hermitian(floor_eigenvalues(x, floor)), x)

    def _onto(self, y: Tensor) -> Tensor:
        """Remove the drift that a step leaves in any further constraint."""
        return y

    def _retract(self, x: Tensor, u: Tensor, half: Tensor) -> Tensor:
        return self._onto(hermitian(torch.add(x + u, product(half.mH, half), alpha=0.5)))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """x + u + ½·u·x⁻¹·u: second order, and positive definite for every u."""
        return self._retract(x, u, product(self._frame(x)[1], u))

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        factor, inverse = self._frame(x)
        half = inverse @ u
        y = self._retract(x, u, half)
        root = matrix_function(congruence(inverse, y), Power(0.5))
        return y, _color(factor @ root @ inverse, v)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        factor, inverse = self._frame(x)
        return self._onto(_color(factor, matrix_function(congruence(inverse, u), Exp())))

    def _relative(self, x: Tensor, y: Tensor, spectrum: Spectrum) -> tuple[Tensor, Tensor, Tensor]:
        """x's frame, and a function of y as seen from it: in double precision if need be."""
        factor, inverse = self._frame(x)
        result, values, _ = decomposed_function(congruence(inverse, y), spectrum)
        if is_spread(values):
            # The two condition numbers multiply, so the product is formed only as a factor.
            x, y = (hermitian(point.to(double_dtype(point.dtype))) for point in (x, y))
            factor, inverse = self._frame(x)
            root = inverse @ checked_cholesky(y, "y")
            result = decomposed_function(root, spectrum, is_root=True)[0]
        refuse_failures(y, result, "y (relative to x)")
        return factor, inverse, result

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        factor, _, logarithm = self._relative(x, y, Log())
        return _color(factor, logarithm).to(x.dtype)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport along the geodesic: e·v·eᴴ with e = (y·x⁻¹)^½."""
        factor, inverse, root = self._relative(x, y, Power(0.5))
        v = v.to(torch.promote_types(v.dtype, root.dtype))
        return _color(factor @ root @ inverse, v).to(x.dtype)

    def geodesic(self, t: float | Tensor, x: Tensor, y: Tensor) -> Tensor:
        if isinstance(t, Tensor):
            return super().geodesic(t, x, y)
        factor, _, power = self._relative(x, y, Power(float(t)))
        return self._onto(_color(factor, power)).to(x.dtype)

    def _logarithm(self, x: Tensor, y: Tensor) -> Tensor:
        """A matrix whose eigenvalues are the logarithms of those of x⁻¹·y."""
        if not (torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)):
            values = eigvalsh(hermitian(congruence(self._frame(x)[1], y)))
            if all_finite(logs := values.log()) and not is_spread(values):
                return torch.diag_embed(logs)
        return self._relative(x, y, Log())[2].to(x.dtype)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        logarithm = self._logarithm(x, y)
        # Equal points are at distance 0 exactly, or rounding would give their gradient a direction.
        equal = real_entries(x - y).detach().abs().amax(-1) == 0
        value = self._whitened_inner(x, logarithm, logarithm).masked_fill(equal, 0)
        return _matrix_axes(value, keepdim)

    def frechet_mean(
        self,
        points: Tensor,
        weights: Tensor | None = None,
        *,
        tol: float | None = None,
        max_iter: int = 200,
    ) -> Tensor:
        """The point nearest, in weighted squared distance, to ``points`` ``(..., K, p, p)``.

        ``weights`` is ``(..., K)``. The mean is the same for every invariant metric.
        """
        return self._onto(frechet_mean(points, weights, tol, max_iter))

    def _from_normal(self, noise: Tensor) -> Tensor:
        logarithm = noise / noise.shape[-1] ** 0.5
        return self._onto(hermitian(matrix_function(logarithm, Exp())))

    def origin(self, *size: Any, dtype: Any = None, device: Any = None, seed: Any = None) -> Tensor:
        shape = size2shape(*size)
        self._assert_check_shape(shape, "x")
        identity = torch.eye(shape[-1], dtype=dtype, device=device)
        return ManifoldTensor(identity.expand(shape).clone(), manifold=self)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> Verdict:
        ok = len(shape) >= 2 and shape[-1] == shape[-2]
        return ok, None if ok else f"`{name}` must end in two equal axes; got {tuple(shape)}"

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        if failed(cholesky(hermitian(x.detach()))).any():
            return False, "`x` is not finite and positive definite"
        return verdict(is_hermitian(x, rtol), f"`x` is not Hermitian to rtol={rtol}")

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        scale = diagonal(x).rsqrt()
        u = u * scale.unsqueeze(-1) * scale.unsqueeze(-2)
        ok = (u - u.mH).abs().amax((-2, -1)) <= rtol * u.abs().amax((-2, -1))
        return verdict(ok, f"`u` is not Hermitian to rtol={rtol}")
