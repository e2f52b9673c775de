"""What every family offers."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._arrays import as_tensor
from ..errors import InputError, first
from ..kernels.formulas import Formula
from .law import RadialLaw
from .quadrature import QuadratureLaw

Parameter = float | Tensor
# The weighted mean over a problem's samples, of a function of their values.
Mean = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]

# Weights are evaluated no nearer to q = 0, where some are infinite. Its square is still a float.
SMALLEST_FORM = 1e-140


class Coordinate(NamedTuple):
    """The search for one unknown parameter.

    It starts at ``sensitivity`` times the log of the variance of log q over a Gaussian's.
    """

    sensitivity: float
    lower: float
    upper: float
    # Whether a free location collapses onto any sample whose share exceeds exp(−coordinate).
    can_collapse: bool = False


class Family:
    """A weight function of q = c·tr(Σ⁻¹S), in d real dimensions.

    ``parameter_names`` lists the attributes that may hold one value per problem.
    """

    parameter_names: tuple[str, ...] = ()
    positive_names: tuple[str, ...] = ()
    fixes_scale = True
    # True where no user's function is involved.
    closed_form = False
    # Whether the estimate minimizes a loss, which a descent can follow.
    has_loss = False
    # Whether only a sample's direction counts. One at the location then takes no part, and a free
    # location is a median.
    directional = False

    @property
    def weighs_alike(self) -> bool:
        """Whether every weight is 1, so that the sample moments are the estimate."""
        return False

    def formula(self, d: Any) -> Formula | None:
        """The weights as kernels know them. A subclass may weigh otherwise, so inherits none."""
        own = vars(type(self)).get("_formula")
        return None if own is None else own(self, d)

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        """The weight u(q) of a sample in the scatter."""
        raise NotImplementedError

    def location_weight(self, q: Tensor, d: Tensor) -> Tensor | None:
        """The weight of a sample in the location, or None if it is ``weight``."""
        return None

    def typical(self, d: Tensor) -> Tensor:
        """A q near the root of q·u(q) = d."""
        return d

    def rough_scale(self, step: Tensor, q: Tensor, d: Tensor, mean: Mean) -> Tensor:
        """A δ that brings q·exp(δ) near its law, given the ``step`` that makes it ``typical``."""
        return torch.nn.functional.hardshrink(step, 2)

    def for_field(self, c: int, d: Parameter) -> Self:
        """This family made ready for data with c reals per entry, or an error if it cannot be."""
        return self

    def check_joint_location(self, d: float) -> None:
        """Raise if a location cannot be estimated together with the scatter."""

    def sampled_weights(self, d: float, device: torch.device) -> Tensor | None:
        """A few weights, which show what the family holds beyond its known ``parameters``."""
        if self.closed_form and self.parameter_names:
            return None
        q = torch.linspace(0.3, 9, 3, dtype=torch.float64, device=device).view(3, 1, 1) * d
        family, size = (
            self.map(lambda x: x.flatten()[0] if isinstance(x, Tensor) else x),
            q.new_full((), d),
        )
        weights = family.weight(q, size), family.location_weight(q, size)
        return torch.cat([weight.flatten() for weight in weights if weight is not None])

    def closes_over_gradients(self, device: torch.device) -> bool:
        """Whether the weights use tensors that require gradients, beyond ``parameters``."""
        weights = None if self.closed_form else self.sampled_weights(1, device)
        return weights is not None and weights.requires_grad

    def coordinates(self) -> list[Coordinate]:
        """The unconstrained coordinates in which the unknown parameters are searched for."""
        return []

    def parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.parameter_names}

    def unknowns(self) -> tuple[str, ...]:
        """The parameters left to estimate."""
        return tuple(name for name in self.parameter_names if getattr(self, name) is None)

    def replace(self, **parameters: Any) -> Self:
        """A copy with other parameters, which are not checked."""
        family = copy.copy(self)
        vars(family).update(parameters)
        return family

    def map(self, function: Callable[[Any], Any]) -> Self:
        """A copy with ``function`` applied to each known parameter."""
        known = {k: function(v) for k, v in self.parameters().items() if v is not None}
        return self.replace(**known) if known else self

    def in_double(self, device: torch.device) -> Self:
        return self.map(lambda value: torch.as_tensor(value, dtype=torch.float64, device=device))

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={describe(v)}" for name, v in self.parameters().items())
        return f"{type(self).__name__}({listed})"


class DensityGenerator(Family):
    """A family with a density proportional to h(q).

    Subclass it and write ``log_h``, elementwise in torch operations. The weights then come from
    autograd, and the normalizer, Fisher coefficients and samples from quadrature. Both arguments
    are float64 tensors, and broadcast. To give an attribute one value per problem, list its name in
    the class attribute ``parameter_names``.

    Example:
        >>> class Slash(te.DensityGenerator):
        ...     def log_h(self, q, d):
        ...         return -(d / 2 + 2) * torch.log1p(q)
        >>> bool(te.fit_elliptical(torch.randn(100, 3), Slash()).converged)
        True
    """

    has_loss = True

    def log_h(self, q: Tensor, d: Tensor) -> Tensor:
        """log h(q), up to a term that does not depend on q."""
        raise NotImplementedError(f"{type(self).__name__} must define log_h(self, q, d).")

    def weight(self, q: Tensor, d: Tensor) -> Tensor:
        """u(q) = −2h′(q)/h(q)."""
        keep_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            d = d.clone() if isinstance(d, Tensor) and d.is_inference() else d
            shared = self.log_h(q.new_ones(()), d)
            # Each element needs its own q, or autograd would sum over the parameters' batch.
            own = q.expand(torch.broadcast_shapes(q.shape, shared.shape)).clone()
            keep_graph = keep_graph and (own.requires_grad or shared.requires_grad)
            total = self.log_h(own.requires_grad_(), d).sum()
            (slope,) = torch.autograd.grad(total, own, create_graph=keep_graph)
        return -2 * slope

    def law(self, d: Tensor) -> RadialLaw:
        """The law of Q, whose density is proportional to h(Q)·Q^(d/2−1)."""
        return QuadratureLaw(self.log_h, self.weight, d)

    def typical(self, d: Tensor) -> Tensor:
        return self.law(d).peak(d)

    def rough_scale(self, step: Tensor, q: Tensor, d: Tensor, mean: Mean) -> Tensor:
        if self.closed_form:
            return super().rough_scale(step, q, d, mean)

        # A user's likelihood may have several peaks in the scale, or a bounded support.
        def likelihood(steps: Tensor) -> Tensor:
            def terms(part: Tensor) -> Tensor:
                values = self.log_h((part * steps.exp()).clamp_min(SMALLEST_FORM), d)
                return values.masked_fill(part <= SMALLEST_FORM, 0)

            return (mean(q, terms) + d / 2 * steps).nan_to_num(-torch.inf)

        offsets = torch.linspace(-4, 4, 65, dtype=q.dtype, device=q.device).view(-1, 1, 1)
        steps = torch.cat([torch.zeros_like(step)[None], step + offsets])
        best = torch.cat([likelihood(some) for some in steps.split(11)]).argmax(0, keepdim=True)
        return steps.gather(0, best)[0]

    def magnitude(self, d: Tensor) -> Tensor:
        """The size of the terms that cancel in a normalized log-density."""
        return d

    def coordinates(self) -> list[Coordinate]:
        if self.unknowns():
            raise InputError(f"{self} cannot estimate its own parameters. Give them values.")
        return []

    def at_coordinates(self, values: list[Tensor], d: Tensor) -> Self:
        """This family with its unknown parameters filled in."""
        return self


def describe(value: Any) -> str:
    if isinstance(value, Tensor) and value.numel() != 1:
        return f"<tensor {tuple(value.shape)}>"
    value = value.item() if isinstance(value, Tensor) else value
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def above(value: Any, bound: Any, name: str, requirement: str) -> Any:
    """Return a parameter as a number or a tensor, if it is finite and greater than ``bound``."""
    if value is None:
        return None
    if isinstance(value, int | float) and isinstance(bound, int | float):
        if bound < value < math.inf:
            return float(value)
        raise InputError(f"{name} must be finite and {requirement}; got {value}.")
    tensor = as_tensor(value, name)
    if tensor.is_complex():
        raise InputError(f"{name} must be real and {requirement}.")
    bad = ~((tensor > bound) & tensor.isfinite())
    if bad.any():
        culprit = tensor.detach().expand(bad.shape)[bad][0]
        raise InputError(f"{first(name, bad)} must be finite and {requirement}; got {culprit:g}.")
    return tensor if isinstance(value, Tensor) or tensor.ndim else float(tensor)


def require_family(family: Any) -> None:
    if not isinstance(family, Family):
        raise InputError(
            f"family must be an instance such as torch_ellip.StudentT(5); got {family!r}."
        )


def require_density(family: Any, purpose: str, known: bool = True) -> DensityGenerator:
    require_family(family)
    if not isinstance(family, DensityGenerator):
        raise InputError(
            f"{purpose} needs a family with a density, and {family} has no likelihood. "
            "Use one such as StudentT."
        )
    if known and family.unknowns():
        raise InputError(
            f"{purpose} needs every parameter of {family}. Give values, or take fit.family from "
            "a fit that estimated them."
        )
    return family
