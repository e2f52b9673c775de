"""A fit for the window around each pixel of an image."""

import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, as_array, device_of, empty, load, require_memory, result_dtype
from ..errors import InputError, require_choice, subscript
from ..families import Family, Gaussian
from ..families.base import Parameter, require_density
from ..fitting.batch import Request
from ..fitting.progress import progress_of
from ..fitting.samples import MatrixSamples, VectorSamples, block_size
from ..fitting.settings import Settings
from ..linalg.basics import all_finite, apply_to_rows, congruence, squared_norm, trace
from ..linalg.factor import whitener
from .elliptical import elliptical_fit
from .results import WindowFit
from .wishart import wishart_fit, wishart_request

_NAME = "the window at image"
_REPORT = ("converged", "status", "iterations", "residual")


def _window_size(size: Any, shape: tuple[int, ...]) -> tuple[int, int]:
    sizes = (size, size) if isinstance(size, numbers.Integral) else tuple(size)
    if len(sizes) != 2 or any(not 1 <= k <= limit or k % 2 != 1 for k, limit in zip(sizes, shape)):
        raise InputError(
            f"size must be odd, or a pair of odd numbers, and fit in the {shape[0]}×{shape[1]} "
            f"image; got {size}."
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


class _Scan(NamedTuple):
    image: Array
    size: tuple[int, int]
    request: Request
    settings: Settings
    device: torch.device

    def _finite(self, pixels: Tensor) -> Tensor:
        return pixels.flatten(2).isfinite().all(-1)

    def _usable(self, pixels: Tensor) -> Tensor:
        return self._finite(pixels) & (pixels.flatten(2) != 0).any(-1)

    def tile(self, down: slice, across: slice) -> dict[str, Tensor]:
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
        windows, corner = _windows(pixels, self.size, *corners), (down.start, across.start)
        request = self.request._replace(data=windows, sample_weight=weights, first_index=corner)
        if own.ndim == 4:
            centres = wishart_fit(request, self.settings)
            distance = trace(congruence(whitener(centres.center), own))
            fields = {key: getattr(centres, key) for key in _REPORT}
            return fields | {"scatter": centres.center, "mahalanobis": distance}
        fit = elliptical_fit(request, self.settings)
        fields = {key: getattr(fit, key) for key in _REPORT}
        if fit.family.directional and not fit.shrinkage.any():
            # Tyler's weight p/t holds the distance already.
            row, column = np.arange(height)[down] - top, np.arange(width)[across] - left
            index = torch.as_tensor(row[:, None] + column * self.size[0], device=own.device)
            inverse = (fit.weights.gather(-1, index.unsqueeze(-1)) * fit._scale()).squeeze(-1)
            distance = (own.shape[-1] / inverse).masked_fill(inverse == 0, 0)
        else:
            scaled = whitener(fit.scaled_scatter())
            distance = squared_norm(apply_to_rows(scaled, own - fit.location))
        return fields | {"scatter": fit.scatter, "location": fit.location, "mahalanobis": distance}


@torch.no_grad()
def fit_windows(
    image: Any,
    size: int | tuple[int, int],
    family: Family = Gaussian(),
    location: Any = "joint",
    *,
    n: Parameter | None = None,
    shrinkage: float | str = 0.0,
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    progress: bool = False,
    device: Any = None,
) -> WindowFit:
    """Fit the window around every pixel, a tile at a time, so that memory stays bounded.

    The result has the image's height and width, and no gradient. Windows at the border slide
    inward.

    Args:
        image: ``(H, W, p)`` vectors for ``fit_elliptical``; or, if ``n`` is given, ``(H, W, p, p)``
            sums of n outer products for ``fit_wishart``.
        size: the window's odd side, or its height and width.
        location: as in ``fit_elliptical``. Single-look radar data has the known location 0.
        on_failure: with "mask", a pixel that is NaN, infinite or all zero is no data. It is
            flagged, and left out of its neighbours' windows.

    The other arguments are those of ``fit_wishart``.
    """
    require_choice("on_failure", on_failure, ("raise", "mask"))
    image = as_array(image, "image")
    shape, home = tuple(image.shape), device_of(image)
    if len(shape) != (3 if n is None else 4):
        raise InputError(
            f"image must be (H, W, p) vectors or, with n, (H, W, p, p) matrices; got {shape}."
        )
    settings = Settings(tol=tol, max_iter=max_iter, on_failure=on_failure)
    request = Request(VectorSamples, _NAME, None, family, 1.0, location, shrinkage=shrinkage)
    if n is not None:
        MatrixSamples.check_shape(shape, "image")
        family = require_density(family, "An image of matrices", known=False)
        request = wishart_request(_NAME, None, n, family, shrinkage=shrinkage)
    height, width, p = shape[:3]
    remedy = f"Is p = {p:,} meant? The channels belong in the last axis."
    result_bytes = height * width * p * p * result_dtype(image).itemsize
    require_memory(result_bytes, home, "The result", remedy)
    device = home if device is None else torch.device(device)
    scan = _Scan(image, _window_size(size, shape), request, settings, device)
    reals = scan.size[0] * scan.size[1] * int(np.prod(shape[2:])) + p * p
    pixels = max(1, (8 if scan.device.type == "cpu" else 1) * block_size(scan.device) // reals)
    columns, rows = min(width, pixels), max(1, pixels // width)

    fields: dict[str, Any] = {"location": None}
    with progress_of(height * width, progress, "window") as bar:
        for top in range(0, height, rows):
            for left in range(0, width, columns):
                place = slice(top, top + rows), slice(left, left + columns)
                for key, value in scan.tile(*place).items():
                    if fields.get(key) is None:
                        fields[key] = empty((height, width, *value.shape[2:]), value.dtype, home)
                    fields[key][place] = value
                bar.solved(value.shape[0] * value.shape[1])
    return WindowFit(**fields)
