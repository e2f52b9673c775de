"""The one place where arrays, as people hold them, become tensors."""

import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import InputError, first

# An array that torch cannot view (read-only, reversed, big-endian, integer) stays in NumPy and is
# converted a block at a time, so that a memory map is never copied whole.
Array = Tensor | np.ndarray

_FLOATS: dict[np.dtype, torch.dtype] = {
    np.dtype(np.float16): torch.float16,
    np.dtype(np.float32): torch.float32,
    np.dtype(np.float64): torch.float64,
    np.dtype(np.complex64): torch.complex64,
    np.dtype(np.complex128): torch.complex128,
}
NUMPY_DTYPES = {dtype: numpy_dtype for numpy_dtype, dtype in _FLOATS.items()}
_WIDE_ENOUGH = frozenset(_FLOATS.values()) - {torch.float16}
_CPU = torch.device("cpu")


def as_array(value: Any, name: str) -> Array:
    """Accept any array-like of numbers, without copying an array."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack([as_tensor(item, name) for item in value])
        if np.ma.is_masked(value):
            value = np.where(value.mask, np.nan, value.data)
        array = np.asarray(value)
        if array.dtype.kind == "O" and (pandas := sys.modules.get("pandas")):
            array = np.where(pandas.isna(array), np.nan, array)
        if array.dtype.kind not in "biufc":
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} is not a rectangular array of numbers on one device ({error}). Drop what is "
            "not numeric; pad sets of unequal length, and give the padding no weight."
        ) from None
    viewable = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if viewable and array.flags.writeable and array.dtype in _FLOATS:
        return torch.from_numpy(array)
    return array


def stored_dtype(array: Array) -> torch.dtype:
    """The floating type whose rounding the values carry. Integers are exact, so count as double."""
    if isinstance(array, Tensor):
        return array.dtype if array.is_floating_point() or array.is_complex() else torch.float64
    widest = torch.complex128 if array.dtype.kind == "c" else torch.float64
    return _FLOATS.get(array.dtype.newbyteorder("="), widest)


def result_dtype(array: Array) -> torch.dtype:
    """The type of results computed from ``array``: single precision at least."""
    return torch.promote_types(stored_dtype(array), torch.float32)


def double_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def device_of(array: Array) -> torch.device:
    return array.device if isinstance(array, Tensor) else _CPU


def _savable(tensor: Tensor) -> Tensor:
    """Some solvers use autograd, which refuses tensors made in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor


def load(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous tensor with the values of ``array``. It may share memory: never write to it."""
    if isinstance(array, Tensor):
        moved = array.to(device).to(dtype, memory_format=torch.contiguous_format)
        return _savable(moved.resolve_conj().resolve_neg().contiguous())
    # What is widened after it is sent takes less time to send.
    sent = dtype if device.type == "cpu" else stored_dtype(array)
    return (
        torch.from_numpy(np.array(array, dtype=NUMPY_DTYPES[sent], order="C")).to(device).to(dtype)
    )


def as_numpy(x: Any) -> Any:
    """A tensor's memory as an array; anything else as it is.

    ``Tensor.numpy`` would leave the caller's storage unable to be resized.
    """
    if not isinstance(x, Tensor):
        return x
    plain = (
        x.detach().resolve_conj().resolve_neg()
        if x.requires_grad or x.is_conj() or x.is_neg()
        else x
    )
    return np.from_dlpack(plain)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a large result. NumPy asks for huge pages, which are several times faster to fault in."""
    if device.type == "cpu" and (count := torch.Size(shape).numel()):
        memory = np.empty(count * dtype.itemsize, np.uint8)
        return torch.from_numpy(memory).view(dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device=device)


def as_tensor(value: Any, name: str) -> Tensor:
    """Any array-like as a floating tensor of single precision at least."""
    array = as_array(value, name)
    if isinstance(array, Tensor):
        return array if array.dtype in _WIDE_ENOUGH else array.to(result_dtype(array))
    return load(array, result_dtype(array), _CPU)


def as_companion(value: Any, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An argument that goes with data on ``device``. Only scalars and non-tensors are moved."""
    if isinstance(value, int | float):
        return torch.full((), value, dtype=dtype, device=device)
    if isinstance(value, Tensor) and value.ndim and value.device != device:
        raise InputError(
            f"{name} is on device {value.device} but the data is on {device}. "
            f"Move it with .to('{device}')."
        )
    tensor = as_tensor(value, name)
    if tensor.is_complex() and not dtype.is_complex:
        raise InputError(f"{name} is complex where a real value is needed. Pass a real one.")
    return _savable(tensor.to(device, dtype))


def as_weights(value: Any, name: str, count: int, device: torch.device) -> Tensor:
    """One finite, non-negative weight for each of ``count`` samples."""
    weights = as_companion(value, name, torch.float64, device)
    if weights.shape[-1:] != (count,):
        raise InputError(
            f"{name} must have shape (..., {count}), one weight per sample; "
            f"got {tuple(weights.shape)}."
        )
    bad = ~(weights.isfinite() & (weights >= 0))
    if bad.any():
        raise InputError(
            f"{first(name, bad)} is negative, NaN or infinite. Weights must be finite and "
            "non-negative; 0 leaves a sample out."
        )
    return weights


def as_shares(value: Any, count: int, device: torch.device, name: str = "weights") -> Tensor:
    """Weights that sum to 1; equal ones for None."""
    if value is None:
        return torch.ones(count, dtype=torch.float64, device=device) / count
    weights = as_weights(value, name, count, device)
    total = weights.sum(-1, keepdim=True)
    if (total == 0).any():
        raise InputError(f"{first(name, total[..., 0] == 0)} are all zero. Make one positive.")
    return weights / total


def broadcast_shapes(**shapes: tuple[int, ...]) -> torch.Size:
    """Broadcast batch shapes, naming them if they disagree."""
    try:
        return torch.Size(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items() if shape)
        raise InputError(
            f"The batch shapes do not broadcast: {listed}. Give one value, or one per problem."
        ) from None


def require_square(shape: tuple[int, ...], name: str) -> None:
    if len(shape) >= 2 and shape[-1] == shape[-2] > 0:
        return
    stacked_last = len(shape) >= 3 and shape[-3] == shape[-2]
    remedy = (
        f"They seem to be stacked on the last axis: pass numpy.moveaxis({name}, -1, -3)."
        if stacked_last
        else "Compute covariances first if these are signals."
    )
    raise InputError(
        f"{name} must hold square matrices in its last two axes; got shape {tuple(shape)}. {remedy}"
    )


def require_memory(size: float, device: torch.device, purpose: str, remedy: str) -> None:
    """Refuse work of ``size`` bytes that the device could never hold."""
    if size < 2**28:
        return
    if device.type == "cuda":
        total: float = torch.cuda.get_device_properties(device).total_memory
    elif os.name == "posix":
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        total = math.inf
    if size > total:
        raise InputError(
            f"{purpose} needs about {size / 2**30:,.0f} GiB of memory, and {device} has "
            f"{total / 2**30:,.0f} GiB. {remedy}"
        )


def free_bytes(device: torch.device) -> float:
    """What a GPU can still give, with what torch holds in reserve."""
    if device.type != "cuda":
        return math.inf
    reserve = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reserve


def split_batch(
    array: Array, batch: torch.Size, event_dims: int, size: int, index: Tensor | None = None
) -> Iterator[Array]:
    """Broadcast to ``batch``, flatten it, and yield ``size`` problems at a time, of all or those
    at ``index``. No more than that is ever copied, unless a gradient needs the whole.
    """
    event = tuple(array.shape[array.ndim - event_dims :])
    whole = batch.numel()
    if tuple(array.shape) != (*batch, *event):
        expand = Tensor.expand if isinstance(array, Tensor) else np.broadcast_to
        array = expand(array, (*batch, *event))  # type: ignore[arg-type]
    if isinstance(array, Tensor) and array.requires_grad and torch.is_grad_enabled():
        # One split keeps the backward pass linear in the batch; a slice per chunk would not.
        flat = array.reshape(whole, *event)
        flat = flat if index is None else flat.index_select(0, index)
        yield from (flat,) if len(flat) <= size else flat.split(size)
    elif index is None and (whole <= size or is_flat(array, batch)):
        rows = array.reshape(whole, *event)
        starts = range(0, whole, size)
        yield from (rows,) if whole <= size else (rows[start : start + size] for start in starts)
    else:
        numbers = np.arange(whole) if index is None else index.numpy(force=True)
        for start in range(0, len(numbers), size):
            some = np.unravel_index(numbers[start : start + size], batch) if batch else ()
            # One problem may be larger than memory, so it comes as a view.
            alone = not batch or len(some[0]) == 1
            yield array[tuple(int(i[0]) for i in some)][None] if alone else array[some]


def is_flat(array: Array, batch: torch.Size) -> bool:
    """Whether ``array``, which has the shape ``batch`` in front, can be flattened in place."""
    return len(batch) < 2 or (
        array.is_contiguous() if isinstance(array, Tensor) else array.flags.c_contiguous
    )
