"""A classification head on matrices."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import double_dtype
from .._precision import full_precision
from .._typing import Device
from ..families import DensityGenerator, StudentT
from ..families.base import require_density
from ..linalg.basics import factor_logdet, field_size, hermitian
from ..linalg.factor import cholesky
from ..manifolds import PositiveDefinite
from ..models.scores import class_scores, precisions_and_logdets
from .base import WishartLayer, promoted
from .channel_scale import ChannelScale

_INITIAL_SPREAD = 0.02


def _squared(roots: Tensor) -> Tensor:
    """A root may be indefinite, so its square is factorized: in double, for the condition."""
    wide = roots.to(double_dtype(roots.dtype))
    return wide @ wide


class WishartDiscriminant(WishartLayer):
    """``(..., p, p)`` to logits ``(..., n_classes)``: log-likelihoods under learned centres.

    Log-likelihoods grow with n and would saturate a softmax, so they are divided by c·n/2 and
    multiplied by a learned gain. The first training batch sets each channel's unit. The parameter
    is ``precision_roots``, whose squares stay semidefinite under any optimizer; see ``centers``.

    Args:
        p: the size of the matrices.
        n_classes: the number of logits.
        n: the samples behind each matrix; p by default.
        family: by default Student with ν = c·n·p/4.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> te.nn.WishartDiscriminant(3, n_classes=4)(C).shape
        torch.Size([40, 4])
    """

    precision_roots: Tensor

    def __init__(
        self,
        p: int,
        n_classes: int,
        n: float | None = None,
        family: DensityGenerator | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n, family if family is None else require_density(family, "This layer"))
        self.p, self.n_classes = p, n_classes
        roots = torch.empty(n_classes, p, p, device=device, dtype=dtype)
        self._register_on_manifold("precision_roots", roots, PositiveDefinite())
        self.log_gain = torch.nn.Parameter(roots.real.new_empty(1))
        self.scale = ChannelScale(p, device=device, dtype=dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        noise = hermitian(torch.randn_like(self.precision_roots)) * (_INITIAL_SPREAD / self.p**0.5)
        self.precision_roots.copy_(noise).diagonal(0, -2, -1).add_(1)
        self.log_gain.zero_()
        self.scale.reset_parameters()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, key = args[0], args[1] + "log_gain"
        # Formats 1 and 2 hold a scalar, which FSDP cannot shard.
        if key in state and not state[key].ndim:
            state[key] = state[key][None]
        super()._load_from_state_dict(*args, **kwargs)

    @property
    def centers(self) -> Tensor:
        """The class centres ``(n_classes, p, p)``, at the input's scale."""
        roots = hermitian(self.precision_roots)
        return precisions_and_logdets(_squared(roots))[0].to(roots.dtype) * self.scale.units()

    def forward(self, x: Tensor) -> Tensor:
        x, roots = promoted(self.scale(x), self.precision_roots)
        n, family = self._model(x)
        family = family or StudentT(field_size(x) * n * self.p / 4)
        with full_precision(x.device):
            roots = hermitian(roots)
            logdets = -factor_logdet(cholesky(_squared(roots)))
            scores = class_scores(x, roots @ roots, logdets, n, family)
        gain = self.log_gain.real.exp() / (n if x.is_complex() else n / 2)
        return (scores * gain).to(x.dtype.to_real())

    def extra_repr(self) -> str:
        return f"{self.p}, {self.n_classes}"
