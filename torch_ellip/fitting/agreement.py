"""Every rank must take the same steps, so all must describe the same problem."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..families import Family
from ..solver.collective import Ranks

# Forms, over d, at which two families are compared.
_PROBES = (0.3, 1.1, 9.0)


def sampled_weights(family: Family, d: float, device: torch.device) -> Tensor | None:
    """A few weights, which show what a family keeps outside its listed parameters."""
    if family.parameter_names:
        return None
    q = torch.tensor(_PROBES, dtype=torch.float64, device=device) * d
    weights = family.weight(q, q.new_full((), d)), family.location_weight(q, q.new_full((), d))
    return torch.cat([weight.flatten() for weight in weights if weight is not None])


def _same(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and ours == theirs
    # Ranks on different processors may round differently.
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, 1e-12, 0, equal_nan=True)


def require_agreement(ranks: Ranks, **arguments: Any) -> None:
    own = {k: x.detach().cpu() if isinstance(x, Tensor) else x for k, x in arguments.items()}
    first, *others = ranks.gather(own)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if not _same(value, other.get(name)):
                raise InputError(
                    "Every rank must pass the same batch shape, p, dtype and arguments; only the "
                    f"samples may differ. {name} is {value} on rank 0, and {other.get(name)} on "
                    f"rank {rank}."
                )
