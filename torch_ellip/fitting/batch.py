"""One call's arguments, checked and flattened into a batch of problems."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._arrays import (
    Array,
    as_array,
    as_companion,
    as_weights,
    broadcast_shapes,
    device_of,
    double_dtype,
    require_memory,
    result_dtype,
)
from ..errors import InputError, require_choice
from ..families import Family
from ..families.base import Parameter, above, require_density, require_family
from ..solver.collective import Ranks
from ..solver.implicit import refuse_transforms
from .arguments import as_bounded, as_guess, as_location, is_chosen
from .samples import Samples
from .settings import Settings
from .structures import Dense, Structure

# p×p arrays that one problem keeps while it is solved.
_WORK_MATRICES = 16


class Request(NamedTuple):
    """What a caller asks for, unchecked. ``name`` and ``first_index`` place the data in errors."""

    kind: type[Samples]
    name: str
    data: Any
    family: Family
    n: Any = 1.0
    location: Any = 0
    sample_weight: Any = None
    shrinkage: Any = 0.0
    init: Any = None
    structure: Structure = Dense()
    first_index: Any = 0
    needs_density: bool = False


class Rows(NamedTuple):
    """The arguments that may differ between problems. A tensor has a row for each, or no axes."""

    n: Parameter | None
    shrinkage: Parameter | None
    parameters: tuple[Parameter | None, ...]
    sample_weight: Any
    centre: Tensor | None
    # Where the caller would start.
    whitener: Tensor | None
    origin: Tensor | None
    # Of the fits that prepared this one.
    verdicts: Tensor | None = None
    rank: Tensor | None = None
    # If the fit works on standard channels: their units ``(B, p)``, and which mostly stood still.
    units: Tensor | None = None
    stale: Tensor | None = None


class Batch(NamedTuple):
    request: Request
    settings: Settings
    data: Array
    # The weights, ready for the data's field. Their parameters are in ``rows``.
    family: Family
    rows: Rows
    # "joint", "mean" or "known".
    location: str
    shape: torch.Size
    size: int
    p: int
    c: int
    dtype: torch.dtype
    # Where the data and the results lie, and where the work is done.
    home: torch.device
    device: torch.device
    ranks: Ranks
    # The samples of each rank.
    counts: tuple[int, ...]
    # Whether anything requires gradients.
    tracked: bool

    @property
    def keeps_state(self) -> bool:
        return self.tracked or self.settings.exact

    def effective_count(self) -> Any:
        """Kish's (Σw)²/Σw², as a row."""
        if (weights := self.rows.sample_weight) is None:
            return float(sum(self.counts))
        mass = self.ranks.sum(weights.sum(-1, keepdim=True))
        shares = weights / mass.masked_fill(mass == 0, 1)
        return self.ranks.sum(shares.square().sum(-1, keepdim=True)).clamp_min(1e-100).reciprocal()

    def family_with(self, parameters: tuple[Parameter | None, ...]) -> Family:
        pairs = zip(self.family.parameters().items(), parameters)
        changed = {name: new for (name, old), new in pairs if new is not old}
        return self.family.replace(**changed) if changed else self.family

    def with_family(self, family: Family) -> Self:
        """Its parameters are numbers or ``(B, 1)``."""
        parameters = tuple(family.parameters().values())
        return self._replace(family=family).with_rows(parameters=parameters)

    def with_rows(self, **changes: Any) -> Self:
        return self._replace(rows=self.rows._replace(**changes))


def _columns(request: Request, data: Array, count: int) -> dict[str, tuple[Any, int]]:
    """Each argument that is given, by name, with the number of axes that one problem has."""
    home, p, wide = device_of(data), data.shape[-1], double_dtype(result_dtype(data))
    numbers = {"n": above(request.n, 0, "n", "positive"), **request.family.parameters()}
    amount, location = request.shrinkage, request.location
    if not (amount is None or is_chosen(amount) or _is_zero(amount)):
        numbers["shrinkage"] = as_bounded(amount, "shrinkage", 1, home)
    columns: dict[str, tuple[Any, int]] = {}
    for name, value in numbers.items():
        if value is not None:
            plain = isinstance(value, float)
            columns[name] = value if plain else as_companion(value, name, torch.float64, home), 0
    if request.sample_weight is not None:
        weights = as_weights(request.sample_weight, "sample_weight", count, home)
        columns["sample_weight"] = weights, 1
    if isinstance(location, str):
        require_choice("location, if not an array,", location, ("joint", "mean"))
    elif not _is_zero(location):
        columns["location"] = as_location(location, "location", p, wide, home), 2
    if request.init is not None:
        columns |= {key: (x, 2) for key, x in as_guess(request.init, p, wide, home).items()}
    return columns


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _flattened(value: Any, event_dims: int, batch: torch.Size) -> Any:
    """Per-problem numbers become a column, which broadcasts against the samples."""
    if isinstance(value, float) or not value.ndim:
        return value
    event = value.shape[value.ndim - event_dims :]
    return value.expand(batch + event).reshape(batch.numel(), *(event or (1,)))


def _check_structure(request: Request, settings: Settings, p: int) -> None:
    if not isinstance(request.structure, Structure):
        raise InputError(
            "structure must be None, or an instance such as torch_ellip.structures.Toeplitz(); got "
            f"{request.structure!r}."
        )
    request.structure.check(p)
    if settings.method != "auto" and not (request.structure.is_dense and request.kind.is_complete):
        raise InputError('A structure, or nan_policy="omit", needs method="auto".')


def _convert(request: Request, settings: Settings, ranks: Ranks) -> Batch:
    settings.check()
    name, kind, family = request.name, request.kind, request.family
    data = as_array(request.data, name)
    shape, dtype, home = tuple(data.shape), result_dtype(data), device_of(data)
    kind.check_shape(shape, name)
    refuse_transforms(data)
    p, c, count = shape[-1], 1 + dtype.is_complex, shape[-1 - kind.event_dims]
    remedy = f"Is p = {p:,} meant? The last axis of {name} holds the channels."
    device = home if settings.device is None else torch.device(settings.device)
    require_memory(_WORK_MATRICES * 8 * c * p**2, device, "One fit", remedy)

    require_family(family)
    _check_structure(request, settings, p)
    if request.needs_density and not (family.directional and request.n is not None):
        require_density(family, "fit_wishart", known=False)
    if settings.method != "auto" and not family.has_loss:
        require_density(family, f'method="{settings.method}"')
    family.coordinates()
    columns = _columns(request, data, count)
    family = family.for_field(c, c * p * columns.get("n", (math.inf,))[0])

    tensors = {key: column for key, column in columns.items() if isinstance(column[0], Tensor)}
    shapes = {key: tuple(x.shape[: x.ndim - dims]) for key, (x, dims) in tensors.items()}
    own = shape[: -1 - kind.event_dims]
    batch = broadcast_shapes(data=own, **shapes) if shapes else torch.Size(own)
    size = batch.numel() * (p * p + count) * dtype.itemsize
    require_memory(size, home, "The result", "Fit fewer problems in each call. " + remedy)
    tracked = torch.is_grad_enabled() and (
        getattr(data, "requires_grad", False)
        or any(x.requires_grad for x, _ in tensors.values())
        or family.closes_over_gradients(device)
    )

    if not batch.numel():
        settings = settings._replace(method="auto")  # geoopt cannot descend on an empty batch.
    location = request.location if isinstance(request.location, str) else "known"
    if location == "joint":
        family.check_joint_location(c * p)
    get = {key: _flattened(*column, batch) for key, column in columns.items()}.get
    parameters = tuple(map(get, family.parameter_names))
    given = get("sample_weight"), get("location"), get("init")
    origin = get("init location") if location == "joint" else None
    rows = Rows(get("n"), get("shrinkage"), parameters, *given, origin)
    layout = batch, batch.numel(), p, c, dtype, home, device
    return Batch(request, settings, data, family, rows, location, *layout, ranks, (count,), tracked)


def as_batch(request: Request, settings: Settings) -> Batch:
    """Check the arguments, on every rank together. The samples are checked as they are read."""
    ranks = Ranks(settings.process_group)
    batch = ranks.together(lambda: _convert(request, settings, ranks))
    if ranks.size == 1:
        return batch
    weighted, family = batch.rows.sample_weight is not None, batch.family
    common = batch.rows._replace(sample_weight=weighted)._asdict() | {
        "family": type(family).__name__
    }
    common |= dict(zip(family.parameter_names, common.pop("parameters")))
    common |= {"The family's weight": family.sampled_weights(batch.c * batch.p, batch.device)}
    common |= {key: getattr(batch, key) for key in ("shape", "p", "dtype", "location", "tracked")}
    common |= settings._asdict() | dict.fromkeys(("progress", "device", "process_group"))
    amount = request.shrinkage if is_chosen(request.shrinkage) else None
    chosen = {"The shrinkage rule": amount, "structure": request.structure, "kind": request.kind}
    ranks.require_same(common | chosen)
    return batch._replace(counts=tuple(ranks.gather(batch.counts[0])))
