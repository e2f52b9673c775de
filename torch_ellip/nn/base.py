"""What the layers share: precision, manifolds that survive conversions, and families."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from .._arrays import as_tensor, require_square
from .._geoopt import Manifold, ManifoldParameter
from .._typing import Device
from ..errors import InputError
from ..families import DensityGenerator, Family, StudentT
from ..families.base import above, require_density, require_family

_TRACKER = ModuleTracker()


def as_matrices(x: Any, p: int | None = None) -> Tensor:
    """The input of a layer, in single precision at least."""
    x = as_tensor(x, "input")
    require_square(x.shape, "input")
    if p is not None and x.shape[-1] != p:
        raise InputError(f"This layer takes {p}×{p} matrices; got shape {tuple(x.shape)}.")
    return x


def promoted(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if x.device != weight.device:
        raise InputError(
            f"The input is on device {x.device} and the layer on {weight.device}. Move one."
        )
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return x.to(dtype), weight.to(dtype)


class Layer(torch.nn.Module):
    """Takes ``device`` and ``dtype`` like any layer, whether or not it has tensors to give them."""

    def __init__(self, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self._manifolds: dict[str, Manifold] = {}

    @property
    def _learns(self) -> bool:
        """Whether to update statistics. A checkpoint's second forward pass must not do it again."""
        return self.training and (torch.compiler.is_compiling() or not _TRACKER.is_bw)

    def _register_on_manifold(self, name: str, value: Tensor, manifold: Manifold) -> None:
        self._manifolds[name] = manifold
        self.register_parameter(name, ManifoldParameter(value, manifold))

    def _restore_manifolds(self) -> None:
        """torch rebuilds parameters as plain ones, which geoopt would then train as Euclidean."""
        for name, manifold in self._manifolds.items():
            value = getattr(self, name)
            # A sharded or otherwise wrapped parameter must stay as its wrapper made it.
            if type(value) is torch.nn.Parameter:
                setattr(self, name, ManifoldParameter(value.data, manifold, value.requires_grad))

    def _added_buffers(self, stored: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
        """Values for the buffers that format 1 lacks, given a reader of those that it has."""
        return {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, value in self._added_buffers(self._buffers.get).items():
            self._buffers.setdefault(name, value)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        for name, value in self._added_buffers(lambda name: state.get(prefix + name)).items():
            state.setdefault(prefix + name, value)
        super()._load_from_state_dict(*args, **kwargs)
        self._restore_manifolds()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_field(tensor: Tensor) -> Tensor:
            """torch's .double() skips complex tensors, and .to(float64) makes them real."""
            if not tensor.is_complex() or fn(tensor.real.new_empty(0)).is_complex():
                return fn(tensor)
            return torch.view_as_complex(fn(torch.view_as_real(tensor.resolve_conj())))

        super()._apply(keep_field, recurse)
        self._restore_manifolds()
        return self


class FamilyLayer(Layer):
    """Registers a family's tensors, so that they train, move and save with the layer."""

    def _set_family(self, family: Family) -> None:
        require_family(family)
        self._family = family
        for name, value in family.parameters().items():
            if isinstance(value, torch.nn.Parameter):
                self.register_parameter(f"family_{name}", value)
            elif isinstance(value, Tensor):
                self.register_buffer(f"family_{name}", value)
            if isinstance(value, ManifoldParameter):
                self._manifolds[f"family_{name}"] = value.manifold

    @property
    def family(self) -> Any:
        values = {k: getattr(self, f"family_{k}", v) for k, v in self._family.parameters().items()}
        for name in self._family.positive_names:
            # A plain optimizer can step across 0.
            if isinstance(values[name], Tensor):
                values[name] = values[name].abs()
        return self._family.replace(**values)


class WishartLayer(FamilyLayer):
    """Treats its input as sample covariances of n samples."""

    def __init__(self, n: float | None, family: DensityGenerator | None) -> None:
        super().__init__()
        self.n = above(n, 0, "n", "positive")
        self._default_family = family is None
        self._set_family(require_density(family or StudentT(), "This layer", known=False))

    def _model(self, x: Tensor) -> tuple[float, DensityGenerator | None]:
        """n, which is p by default, and the family if one was given."""
        return self.n or float(x.shape[-1]), None if self._default_family else self.family
