"""Offer a batch to the kernels, which answer its plain problems and decline the rest."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import (
    NUMPY_DTYPES,
    Array,
    as_numpy,
    double_dtype,
    is_flat,
    load,
    split_batch,
    stored_dtype,
)
from ..families.student import LOG_TAILS
from ..kernels import fits as kernels
from ..kernels import formulas, records
from ..kernels.launch import Listeners
from ..linalg.basics import can_compile, real_view
from ..linalg.defects import rounding_tolerance, singular_condition
from ..linalg.threads import team
from .batch import Batch
from .solution import Solution, State, Values, unknown_names
from .unknowns import n_is_unbounded

_MAX_ITER = 100
# Data that a kernel cannot read where it lies is converted this many numbers at a time. One
# problem is never cut, so the torch code streams one that is larger than the second number.
_CONVERTED, _LARGEST_CONVERTED = 2**20, 2**24
# The Student whose weights are all exactly 1.
_GAUSSIAN_NU = 2.0**100
_WITH_UNKNOWN_N = formulas.GAUSSIAN, formulas.STUDENT
LOCATES = {"known": records.KNOWN, "mean": records.MEAN, "joint": records.FREE}
_READABLE = frozenset(NUMPY_DTYPES.values()) - {np.dtype(np.float16)}


def _is_readable(data: Array) -> bool:
    if isinstance(data, Tensor):
        return NUMPY_DTYPES.get(data.dtype) in _READABLE and not (data.is_conj() or data.is_neg())
    return data.dtype in _READABLE


def _entries(batch: Batch) -> int:
    return batch.counts[0] * batch.p**batch.request.kind.event_dims


def applies(batch: Batch) -> bool:
    settings = batch.settings
    plain = settings.method == "auto" and not settings.keep_history and batch.ranks.size == 1
    if not (plain and can_compile(batch.home) and can_compile(batch.device)):
        return False
    if not (batch.size and batch.counts[0] and batch.c * batch.p <= kernels.LARGEST_FIT):
        return False
    has_kernel = batch.request.kind.has_kernel and batch.request.structure.is_dense
    formula = batch.family.formula(batch.c * batch.p) if has_kernel else None
    if formula is None or (
        batch.rows.n is None and (formula.kind not in _WITH_UNKNOWN_N or batch.p == 1)
    ):
        return False
    return (_is_readable(batch.data) and batch.rows.units is None) or _entries(
        batch
    ) <= _LARGEST_CONVERTED


def _pieces(batch: Batch) -> Iterator[np.ndarray]:
    data, dims = batch.data, 1 + batch.request.kind.event_dims
    readable = _is_readable(data)
    if (units := batch.rows.units) is not None:
        size, wide = max(1, _CONVERTED // _entries(batch)), double_dtype(batch.dtype)
        for piece, scales in zip(split_batch(data, batch.shape, dims, size), units.split(size)):
            yield as_numpy(batch.request.kind.standardized(load(piece, wide, batch.home), scales))
        return
    own = data.shape[: data.ndim - dims] == batch.shape
    if readable and own and len(batch.shape) < 2:
        yield as_numpy(data) if batch.shape else as_numpy(data)[None]
        return
    whole = readable and (len(batch.shape) < 2 or (own and is_flat(data, batch.shape)))
    size = batch.size if whole else max(1, _CONVERTED // _entries(batch))
    for piece in split_batch(data, batch.shape, dims, size):
        yield as_numpy(piece if readable else load(piece, batch.dtype, batch.home))


def columns_of(values: tuple[Any, ...], size: int) -> np.ndarray:
    """Numbers and rows side by side; one row if all are numbers."""
    if set(map(type, values)) == {float}:
        return np.array([values])
    return np.hstack([np.broadcast_to(as_numpy(x), (size, 1)) for x in values])


def _parameters(batch: Batch, formula: formulas.Formula) -> np.ndarray:
    """``records.PARAMETERS``, with starts for the unknowns."""
    n = float(batch.p) if batch.rows.n is None else batch.rows.n
    own = (_GAUSSIAN_NU,) if formula.kind == formulas.GAUSSIAN else formula.parameters
    own = tuple(4 + batch.c * batch.p * n / 4 if x is None else x for x in own)
    amount = 0.0 if batch.rows.shrinkage is None else batch.rows.shrinkage
    return columns_of((n, amount, *own, 0.0, 0.0, 0.0)[: len(records.PARAMETERS)], batch.size)


@functools.lru_cache(maxsize=64)
def _limits(tol: float, budget: int, stored: torch.dtype, p: int, trusted: bool) -> kernels.Limits:
    """Those of the torch code's verdicts have a margin, so that it decides the close cases."""
    dtype = torch.promote_types(stored, torch.float32)
    return kernels.Limits(
        tol,
        min(budget, _MAX_ITER),
        singular_condition(dtype, p) / 2,
        max(2 * torch.finfo(dtype).tiny, 1e-100),
        min(torch.finfo(dtype).max / 2, 1e100),
        0.0 if trusted else rounding_tolerance(stored),
        LOG_TAILS.lower,
        LOG_TAILS.upper,
    )


def _empty_outputs(batch: Batch) -> kernels.Outputs:
    size, p, count, exact = batch.size, batch.p, batch.counts[0], batch.keeps_state
    dtype = double_dtype(batch.dtype) if exact else batch.dtype
    own, real = NUMPY_DTYPES[dtype], NUMPY_DTYPES[dtype.to_real()]
    shrunk = batch.rows.shrinkage is not None and np.any(as_numpy(batch.rows.shrinkage))
    return kernels.Outputs(
        np.empty((size, p, p), NUMPY_DTYPES[batch.dtype]),
        np.empty((size, count), real),
        np.empty((size, p), own) if batch.request.kind.has_location else None,
        np.empty((size, p, p), own) if exact else None,
        np.empty((size, count)) if exact else None,
        np.empty((size, count)) if exact and shrunk and unknown_names(batch) else None,
    )


def _state(
    batch: Batch, location: Tensor | None, plain_forms: Tensor | None, report: dict[str, np.ndarray]
) -> State:
    origin = offset = pinned = coordinates = None
    if batch.location == "joint" and location is not None:
        origin = real_view(location).unsqueeze(-1)
        offset = torch.zeros_like(origin)
        if batch.family.directional:
            pinned = torch.from_numpy(np.zeros((batch.size, 1), bool))
    if names := unknown_names(batch):
        columns = ["scale_coordinate", *(f"{name}_coordinate" for name in names)]
        coordinates = torch.from_numpy(np.stack([report[name] for name in columns], -1))
    logdet = torch.from_numpy(report["mean_logdet"][:, None]) if "n" in names else None
    by_kernel = torch.from_numpy(np.ones(batch.size, bool))
    return State(by_kernel, origin, offset, pinned, coordinates, plain_forms, logdet)


def solve(batch: Batch, progress: Listeners) -> tuple[Solution | None, Tensor | None]:
    """Every problem's row, and the index of the declined ones, whose rows mean nothing.

    Both are None if no kernel applies.
    """
    if not applies(batch):
        return None, None
    rows, names = batch.rows, unknown_names(batch)
    formula = batch.family_with(rows.parameters).formula(batch.c * batch.p)
    assert formula is not None
    location = as_numpy(rows.centre if rows.origin is None else rows.origin)
    given = (
        as_numpy(rows.sample_weight),
        _parameters(batch, formula),
        None if location is None else location[..., 0],
        as_numpy(rows.whitener),
    )
    outputs, table = _empty_outputs(batch), np.empty((len(records.REPORT), batch.size))
    model = kernels.Model(formula.kind, LOCATES[batch.location], "n" in names, "nu" in names)
    settings, threads, done = batch.settings, team(), 0
    tol, stored = float(settings.tolerance(batch.dtype)), stored_dtype(batch.data)
    limits = _limits(tol, settings.budget, stored, batch.p, settings.trusted)
    for data in _pieces(batch):
        arrays: Any = (*given, *outputs, table.T)
        if len(data) < batch.size:
            span = slice(done, done + len(data))
            arrays = [x if x is None or len(x) == 1 else x[span] for x in arrays]
        inputs, own = kernels.Inputs(data, *arrays[:4]), kernels.Outputs(*arrays[4:-1])
        kernels.fit(inputs, model, limits, own, arrays[-1], threads, progress)
        done += len(data)

    report = dict(zip(records.REPORT, table if names else table[:2]))
    declined = report["iterations"] == 0
    if rows.verdicts is not None:
        declined |= as_numpy(rows.verdicts) > 0
    if rows.n is None:
        declined |= n_is_unbounded(report["n_coordinate"])
    tensor = torch.from_numpy
    scatter, weights = tensor(outputs.scatter), tensor(outputs.weights)
    location, whitener, forms, plain_forms = (x if x is None else tensor(x) for x in outputs[2:])
    unknowns = tuple(tensor(report[name]) for name in names)
    solution = Solution(
        Values(scatter, weights, location, unknowns, whitener, forms),
        tensor(np.zeros(batch.size, np.int64)),
        tensor(report["iterations"].astype(np.int64)),
        tensor(report["residual"]),
        tensor(report["scale_variance"]) if names else None,
        None,
        _state(batch, location, plain_forms, report) if batch.keeps_state else None,
    )
    return solution, tensor(declined.nonzero()[0])
