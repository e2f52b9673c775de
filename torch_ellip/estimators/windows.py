"""A fit for the window around each pixel of an image."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import (
    Array,
    as_array,
    device_of,
    double_dtype,
    empty,
    load,
    require_memory,
    result_dtype,
)
from .._precision import full_precision
from .._typing import ArrayLike, Device
from ..errors import InputError, require_choice, subscript
from ..families import Family, Gaussian, Tyler
from ..families.base import Parameter, require_family
from ..fitting.batch import Request
from ..fitting.progress import progress_of
from ..fitting.samples import MatrixSamples, VectorSamples, block_size
from ..fitting.settings import Settings, arguments_of
from ..fitting.structures import Dense, Structure
from ..linalg.basics import all_finite, apply_to_rows, congruence, squared_norm, trace
from ..linalg.factor import whitener
from .compound import compound_fit
from .elliptical import elliptical_fit
from .recipe import about_known
from .results import EllipticalFit, WindowFit
from .wishart import wishart_fit, wishart_request

_NAME = "the window at image"
_REPORT = ("converged", "status", "iterations", "residual", "count", "shrinkage")


def _sides(size: Any, name: str, shape: tuple[int, ...], outer: str) -> tuple[int, int]:
    sizes = (size, size) if isinstance(size, numbers.Integral) else tuple(size)
    if len(sizes) != 2 or any(not 1 <= k <= limit or k % 2 != 1 for k, limit in zip(sizes, shape)):
        raise InputError(
            f"{name} must be odd, or a pair of odd numbers, and fit in the {shape[0]}×{shape[1]} "
            f"{outer}; got {size}."
        )
    return int(sizes[0]), int(sizes[1])


def _windows(pixels: Tensor, size: tuple[int, int], top: Tensor, left: Tensor) -> Tensor:
    """``(rows, columns, K, ...)``: the windows with a corner at each ``top`` and ``left``."""
    # In a strip that is stored column by column, each window is one run of memory.
    strips = pixels.unfold(0, size[0], 1)[top].movedim(-1, 2).contiguous()
    event, column = pixels.shape[2:], strips[0, 0].numel()
    runs = strips.flatten().unfold(0, size[1] * column, column)
    starts = torch.arange(len(top), device=top.device)[:, None] * pixels.shape[1] + left
    out = empty((starts.numel(), runs.shape[1]), runs.dtype, runs.device)
    return torch.index_select(runs, 0, starts.flatten(), out=out).view(*starts.shape, -1, *event)


def _corners(span: slice, size: int, length: int) -> np.ndarray:
    """Windows at the border slide inward, so that each has all its samples."""
    return np.clip(np.arange(length)[span] - size // 2, 0, length - size)


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


class _Scan(NamedTuple):
    image: Array
    size: tuple[int, int]
    guard: tuple[int, int] | None
    request: Request
    # Of a window of vectors.
    estimator: Callable[..., EllipticalFit]
    settings: Settings
    device: torch.device

    def _unguarded(self, row: np.ndarray, column: np.ndarray) -> Tensor:
        """Which samples count, for pixels at these places in their windows."""
        assert self.guard is not None
        down, across = (
            torch.as_tensor(abs(np.arange(size) - own[:, None]) > side // 2, device=self.device)
            for own, size, side in zip((row, column), self.size, self.guard)
        )
        return (down[:, None, None, :] | across[:, :, None]).flatten(2)

    def _finite(self, pixels: Tensor) -> Tensor:
        return pixels.flatten(2).isfinite().all(-1)

    def _usable(self, pixels: Tensor) -> Tensor:
        return self._finite(pixels) & (pixels.flatten(2) != 0).any(-1)

    def samples(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The windows of the pixels with these numbers, and which of their samples count."""
        assert self.guard is not None
        shape, size = torch.Size(self.image.shape[:2]), self.size
        places = np.unravel_index(index.numpy(force=True), shape)
        rows, columns = (
            _corners(slice(None), side, length)[own, None] + np.arange(side)
            for own, side, length in zip(places, size, shape)
        )
        wide = double_dtype(result_dtype(self.image))
        windows = load(self.image[rows[:, :, None], columns[:, None]], wide, index.device)
        down, across = (
            abs(x - own[:, None]) > side // 2
            for x, own, side in zip((rows, columns), places, self.guard)
        )
        counted = torch.as_tensor(down[:, :, None] | across[:, None], device=index.device).flatten(
            1
        )
        windows = windows.flatten(1, 2)
        if self.settings.on_failure == "mask":
            counted = counted & self._usable(windows)
        return about_known(windows, self.request.location, shape, index), counted.double()

    def tile(self, down: slice, across: slice) -> tuple[Any, dict[str, Tensor]]:
        """The fit, and the fields of the result."""
        (height, width), masked = self.image.shape[:2], self.settings.on_failure == "mask"
        top, left = _corners(down, self.size[0], height), _corners(across, self.size[1], width)
        dtype = result_dtype(self.image)
        region = self.image[top[0] : top[-1] + self.size[0], left[0] : left[-1] + self.size[1]]
        pixels, own = (load(x, dtype, self.device) for x in (region, self.image[down, across]))
        if not (masked or all_finite(pixels)) and (bad := ~self._finite(pixels)).any():
            place = subscript("image", bad.nonzero()[0].cpu().numpy() + np.array([top[0], left[0]]))
            raise InputError(
                f'{place} holds NaN or infinity. on_failure="mask" treats it as no data.'
            )
        corners = [torch.as_tensor(x - x[0], device=self.device) for x in (top, left)]
        weights = None
        if masked and not (usable := self._usable(pixels)).all():
            weights = _windows(usable, self.size, *corners) & self._usable(own)[..., None]
        row, column = np.arange(height)[down] - top, np.arange(width)[across] - left
        if self.guard is not None:
            weights = self._unguarded(row, column) & (True if weights is None else weights)
        windows, corner = _windows(pixels, self.size, *corners), (down.start, across.start)
        request = self.request._replace(data=windows, sample_weight=weights, first_index=corner)
        if own.ndim == 4:
            centres = wishart_fit(request, self.settings)
            distance = trace(congruence(whitener(centres.center), own))
            return centres, {"n": centres.n, "scatter": centres.center, "mahalanobis": distance}
        fit = self.estimator(request, settings=self.settings)
        fields, scales = {"scatter": fit.scatter, "location": fit.location}, None
        if not fit.family.fixes_scale:
            fields["_scales"] = scales = fit._scale()
        if self.guard is not None:
            fields["_textures"] = fit._texture()
        is_plain = self.guard is None and not (fit.shrinkage.any() or fit._recipe.is_compound)
        if fit.family.directional and is_plain and scales is not None:
            # Tyler's weight p/t holds the distance already.
            index = torch.as_tensor(row[:, None] + column * self.size[0], device=own.device)
            inverse = (fit.weights.gather(-1, index.unsqueeze(-1)) * scales).squeeze(-1)
            distance = (own.shape[-1] / inverse).masked_fill(inverse == 0, 0)
        else:
            frame = whitener(fit.scatter if scales is None else fit.scatter * scales.unsqueeze(-1))
            distance = squared_norm(apply_to_rows(frame, own - fit.location))
        return fit, fields | {"mahalanobis": distance}


@torch.no_grad()
def fit_windows(
    image: ArrayLike,
    size: int | tuple[int, int],
    family: Family | str = Gaussian(),
    location: ArrayLike = "joint",
    *,
    guard: int | tuple[int, int] | None = None,
    n: Parameter | None = None,
    shrinkage: float | str = 0.0,
    structure: Structure | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    progress: bool = False,
    device: Device = None,
) -> WindowFit:
    """Fit the window around every pixel, a tile at a time, so that memory stays bounded.

    The result has the image's height and width, and no gradient. Windows at the border slide
    inward.

    Args:
        image: ``(H, W, p)`` vectors for ``fit_elliptical``, or ``(H, W, p, p)`` sums of n outer
            products for ``fit_wishart``, whose n is estimated in each window if it is None.
        size: the window's odd side, or its height and width.
        family: any family, or "compound" for ``fit_compound_gaussian``.
        location: as in ``fit_elliptical``. Single-look radar data has the known location 0.
        guard: the odd side, or sides, of the square around each pixel that its window leaves out,
            so that a target cannot hide itself. Detectors' p-values need 1 at least.
        on_failure: with "mask", a pixel that is NaN, infinite or all zero is no data. It is
            flagged, and left out of its neighbours' windows.

    The other arguments are those of ``fit_wishart``.

    Example:
        >>> image = torch.randn(20, 30, 3, dtype=torch.complex64)
        >>> te.fit_windows(image, 7, te.Tyler(), location=0, guard=3).scatter.shape
        torch.Size([20, 30, 3, 3])
    """
    require_choice("on_failure", on_failure, ("raise", "mask"))
    image = as_array(image, "image")
    shape, home = tuple(image.shape), device_of(image)
    of_matrices = len(shape) == 4
    if not (of_matrices or (len(shape) == 3 and n is None)):
        raise InputError(
            f"image must be (H, W, p) vectors, with no n, or (H, W, p, p) matrices; got {shape}."
        )
    settings = Settings(
        tol=tol, max_iter=max_iter, on_failure=on_failure, arguments=arguments_of(fit_windows)
    )
    estimator: Any = elliptical_fit
    if isinstance(family, str):
        require_choice("family, if a string,", family, ("compound",))
        family, estimator = Tyler(), partial(compound_fit, regularization="auto")
    require_family(family)
    device = home if device is None else torch.device(device)
    family, location = family.map(partial(_moved, device=device)), _moved(location, device)
    n, shrinkage = _moved(n, device), _moved(shrinkage, device)
    options: Any = {"shrinkage": shrinkage, "structure": structure or Dense()}
    request = Request(VectorSamples, _NAME, None, family, 1.0, location, **options)
    if of_matrices:
        MatrixSamples.check_shape(shape, "image")
        request = wishart_request(_NAME, None, n, family, **options)
    size = _sides(size, "size", shape, "image")
    guard = None if guard is None else _sides(guard, "guard", size, "window")
    if guard == size:
        raise InputError(
            f"A guard of {guard} leaves nothing of the window. Make the window larger."
        )
    height, width, p = shape[:3]
    remedy = f"Is p = {p:,} meant? The channels belong in the last axis."
    result_bytes = height * width * p * p * result_dtype(image).itemsize
    require_memory(result_bytes, home, "The result", remedy)
    scan = _Scan(image, size, guard, request, estimator, settings, device)
    reals = scan.size[0] * scan.size[1] * int(np.prod(shape[2:])) + p * p
    pixels = max(1, (8 if scan.device.type == "cpu" else 1) * block_size(scan.device) // reals)
    columns, rows = min(width, pixels), max(1, pixels // width)

    fields: dict[str, Any] = {"location": None}
    with progress_of(height * width, progress, "window") as bar, full_precision(device):
        for top in range(0, height, rows):
            for left in range(0, width, columns):
                place = slice(top, top + rows), slice(left, left + columns)
                fit, found = scan.tile(*place)
                found |= {key: getattr(fit, key) for key in _REPORT}
                found |= {key: getattr(fit.family, key) for key in family.unknowns()}
                for key, value in found.items():
                    if fields.get(key) is None:
                        fields[key] = empty((height, width, *value.shape[2:]), value.dtype, home)
                    fields[key][place] = value
                bar.solved(value.shape[0] * value.shape[1])
    family = family.map(partial(_moved, device=home)).replace(
        **{key: fields.pop(key) for key in family.unknowns()}
    )
    if not of_matrices:
        own = "each window holds its own pixel. Pass fit_windows a guard."
        fields["_recipe"] = fit._recipe._replace(
            samples=fit._recipe.samples and scan.samples, objection=own * (guard is None)
        )
    return WindowFit(family=family, **fields)
