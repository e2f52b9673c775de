"""Robust batch normalization."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from .._arrays import double_dtype
from .._precision import full_precision
from .._typing import ArrayLike, Device, Group
from ..errors import InputError
from ..estimators.groups import Groups
from ..estimators.layer_centers import group_whiteners
from ..families import DensityGenerator
from ..linalg.basics import congruence, hermitian, trace
from ..linalg.factor import unwhiten, whitener
from ..linalg.products import sandwich
from ..manifolds import PositiveDefinite
from ..solver.collective import Ranks
from .base import as_matrices, promoted
from .dispersion import Spread
from .domains import grouped
from .running import Running
from .tracking import TrackingLayer

# The centre of fewer matrices of a domain would take much of what tells them apart.
_FEWEST_IN_A_BATCH, _FEWEST_TO_ADAPT = 8, 4
_ADAPTED = 1e-4


def _whitener(running: Running, flat: Tensor) -> Tensor:
    return whitener(running.center.to(double_dtype(flat.dtype)))


def _mapped(flat: Tensor, groups: Groups, factors: Tensor) -> Tensor:
    """factorᴴ · x · factor, with the factor of each matrix's group."""
    factors = factors.to(flat.dtype)
    if groups.codes is None:
        return sandwich(flat, factors)
    return congruence(groups.each(factors.mH, 2), flat)


def _too_small(flat: Tensor, groups: Groups, empty: Tensor | None) -> Tensor | None:
    """Which groups take their running statistics. None if none does."""
    if groups.codes is None:
        return flat.new_ones((), dtype=torch.bool) if len(flat) < 2 else empty
    small = groups.total(trace(flat.detach()).ne(0).long()) < _FEWEST_IN_A_BATCH
    return small if small.any() else None


class WishartBatchNorm(TrackingLayer):
    """Move the batch's robust centre to a learned bias, by one congruence.

    All leading dimensions count as the batch, and gradients pass through its centre. A batch of
    one, which would always map to the bias, uses the running centre.

    ``forward(x, domains)`` takes an integer for each matrix, such as its recording, or one for all.
    Each domain then has its own statistics, which the ``state_dict`` holds.
    One with fewer than 8 matrices in a batch uses its running ones. Before
    evaluating a new domain, call ``adapt``.

    Args:
        p: the size of the matrices.
        n: the samples behind each matrix, for a ``family``; p by default.
        family: take this family's maximum likelihood centre. By default it is that of
            ``fit_center``, to about 1%.
        momentum: the running centre's rate. Its average is debiased, so the first batch sets it
            and the data's units do not matter. A batch much farther from it than the last ones is
            left out, until a few more show that the change lasts. None takes the plain mean
            of all the batches' centres.
        affine: learn the bias. The parameter is ``bias_root``, whose square stays semidefinite
            under any optimizer.
        process_group: take the batch from all this group's ranks, as ``SyncBatchNorm`` does.
        dispersion: also raise the centred matrices to the power that brings their typical root
            mean square log eigenvalue to exp(``log_spread``), which starts at 1 and is learned if
            ``affine``.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> layer = te.nn.WishartBatchNorm(3)
        >>> centred = layer(1e-12 * C, domains=torch.arange(40) % 2)
        >>> layer.adapt(C, 2).eval()(C, 2).shape
        torch.Size([40, 3, 3])

    Reference:
        R. J. Kobler, J. Hirayama, Q. Zhao and M. Kawanabe, "SPD domain-specific batch normalization
        to crack interpretable unsupervised domain adaptation in EEG", NeurIPS 2022.
    """

    bias_root: Tensor | None
    log_spread: Tensor | None

    def __init__(
        self,
        p: int,
        n: float | None = None,
        family: DensityGenerator | None = None,
        momentum: float | None = 0.1,
        affine: bool = True,
        process_group: Group = None,
        *,
        dispersion: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n, family)
        if momentum is not None and not 0 < momentum <= 1:
            raise InputError(f"momentum must be None, or lie in (0, 1]; got {momentum}.")
        self.p, self.momentum, self.process_group = p, momentum, process_group
        identity = torch.eye(p, device=device, dtype=dtype)
        if affine:
            self._register_on_manifold("bias_root", identity.clone(), PositiveDefinite())
        else:
            self.register_parameter("bias_root", None)
        self._register_statistics(identity, dispersion)
        if dispersion:
            spread = torch.nn.Parameter(identity.real.new_zeros(1)) if affine else None
            self.register_parameter("log_spread", spread)

    def reset_running_stats(self) -> None:
        """Forget the statistics, those of all domains too."""
        self._domains = None
        self._write(None, self._fresh())

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.bias_root is not None:
            self.bias_root.copy_(self.running_center)
        if self.dispersion and self.log_spread is not None:
            self.log_spread.zero_()

    def _checked(self, x: Any) -> Tensor:
        x, stored = promoted(as_matrices(x, self.p), self.running_center)
        if stored.is_complex() and not self.running_center.is_complex():
            raise InputError(f"The input is complex. Build this layer with dtype={x.dtype}.")
        return x

    def _in_training(self, flat: Tensor, labels: list[int] | None, groups: Groups) -> Tensor:
        running, learns = self._read(labels), self._learns
        frame, empty = group_whiteners(flat, groups, *self._model(flat))
        small = _too_small(flat, groups, empty)
        if learns:
            running = running.after_center(frame, empty, self.momentum)
        elif small is not None:
            running = self._as_first_used(flat, running)
        if small is not None:
            frame = torch.where(small[..., None, None], _whitener(running, flat), frame)
        spread = log_powers = None
        if self.dispersion:
            spread = Spread.of(_mapped(flat, groups, frame.mH))
            found = spread.log_dispersions(groups)
            if learns:
                # A first matrix alone is its own centre.
                alone = (running.batches == 1) & (False if small is None else small)
                running = running.after_dispersion(
                    found.detach().masked_fill(alone, torch.nan), self.momentum
                )
            log_powers = found if small is None else found.where(~small, running.log_dispersion)
        if learns:
            self._write(labels, running)
            if small is not None:
                self._remember(flat, running)
        return self._normalized(flat, groups, frame, spread, log_powers)

    def _normalized(
        self,
        flat: Tensor,
        groups: Groups,
        frame: Tensor,
        spread: Spread | None,
        log_dispersions: Any,
    ) -> Tensor:
        bias = None if self.bias_root is None else hermitian(self.bias_root.to(flat.dtype))
        if not self.dispersion:
            factor = frame.mH.to(flat.dtype)
            return _mapped(flat, groups, factor if bias is None else factor @ bias)
        spread = spread or Spread.of(_mapped(flat, groups, frame.mH))
        wanted = 0 if self.log_spread is None else self.log_spread.real
        raised = spread.raised((wanted - groups.each(log_dispersions)).to(flat.dtype.to_real()))
        return raised if bias is None else sandwich(raised, bias)

    def forward(self, x: Tensor, domains: ArrayLike | None = None) -> Tensor:
        x = self._checked(x)
        ranks = Ranks(self.process_group if self.training else None)
        flat, own, labels, groups = x.reshape(-1, self.p, self.p), slice(None), None, Groups()
        if domains is not None or ranks.size > 1:
            flat, own, labels, groups = grouped(x, domains, ranks)
        if labels == []:
            return x
        with full_precision(x.device):
            if self.training:
                return self._in_training(flat, labels, groups)[own].view(x.shape)
            running = self._read(labels)
            frame, dispersions = _whitener(running, flat), running.log_dispersion
            return self._normalized(flat, groups, frame, None, dispersions).view(x.shape)

    @torch.no_grad()
    def adapt(self, x: Tensor, domains: ArrayLike | None = None) -> Self:
        """Set these domains' statistics from unlabelled matrices, and change nothing else.

        With no ``domains`` it sets those that the layer uses without them.
        """
        x = self._checked(x)
        flat, _, labels, groups = grouped(x, domains, Ranks())
        counts = groups.total(trace(flat).ne(0).long()).reshape(-1).tolist()
        for name, count in zip([f"Domain {k}" for k in labels or ()] or ["x"], counts or [0]):
            if count < _FEWEST_TO_ADAPT:
                raise InputError(
                    f"{name} has {count} matrices that hold data, and a centre needs "
                    f"{_FEWEST_TO_ADAPT}. Pass more at once."
                )
        with full_precision(x.device):
            frame = group_whiteners(flat, groups, *self._model(flat), _ADAPTED).whitener
            running = self._fresh(*frame.shape[:-2])
            # As many batches as make the next one's rate the usual one.
            running = running._replace(
                center=unwhiten(frame.to(double_dtype(frame.dtype))),
                batches=running.batches + math.ceil(3 / (self.momentum or 1)),
            )
            if self.dispersion:
                found = Spread.of(_mapped(flat, groups, frame.mH)).log_dispersions(groups)
                running = running._replace(log_dispersion=found)
        self._write(labels, running)
        return self

    def extra_repr(self) -> str:
        return f"{self.p}, momentum={self.momentum}" + ", dispersion=True" * self.dispersion
