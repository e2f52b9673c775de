"""Shape matrices."""

import torch
from torch import Tensor

from .._precision import in_full_precision
from ..linalg.basics import congruence, factor_logdet, hermitian, trace, traceless
from ..linalg.defects import condition
from ..linalg.factor import cholesky
from ..linalg.fusion import fused
from .affine import frame
from .base import Verdict, verdict
from .positive_definite import PositiveDefinite


class UnitDeterminant(PositiveDefinite):
    """SH⁺⁺: positive definite matrices of determinant 1, with the affine-invariant metric.

    Example:
        >>> x = torch.diag(torch.tensor([1.0, 4.0]))
        >>> te.manifolds.UnitDeterminant().projx(x).diagonal()
        tensor([0.5000, 2.0000])
    """

    name = "UnitDeterminant"

    @staticmethod
    @fused(2)
    def _onto(y: Tensor) -> Tensor:
        return y * (factor_logdet(cholesky(y)) / -y.shape[-1]).exp()[..., None, None]

    def projx(self, x: Tensor) -> Tensor:
        return self._onto(super().projx(x))

    @in_full_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        u = hermitian(u)
        return (
            u
            - (trace(congruence(frame(x, self._point_name)[1], u)) / x.shape[-1])[..., None, None]
            * x
        )

    @in_full_precision
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return hermitian(traceless(x @ hermitian(u)) @ x)

    def _rounding(self, x: Tensor) -> Tensor:
        return 4 * torch.finfo(x.dtype).eps * condition(*frame(x.detach(), "x"))

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        ok, reason = super()._check_point_on_manifold(x, atol=atol, rtol=rtol)
        if not ok:
            return ok, reason
        allowed = rtol * x.shape[-1] + self._rounding(x)
        return verdict(factor_logdet(cholesky(x)).abs() <= allowed, "det `x` is not 1")

    @in_full_precision
    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        ok, reason = super()._check_vector_on_tangent(x, u, atol=atol, rtol=rtol)
        if not ok:
            return ok, reason
        drift = trace(congruence(frame(x, self._point_name)[1], u)).abs()
        # x has no units here, so an absolute tolerance has a meaning.
        allowed = atol + (rtol + self._rounding(x)) * self.norm(x, u)
        return verdict(drift <= allowed, "tr(x⁻¹·u) is not 0")
