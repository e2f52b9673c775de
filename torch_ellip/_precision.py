"""Keep autocast and TF32 out of our products: a positive definite matrix needs all its digits."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}
_PRODUCTS = frozenset(
    {"matmul", "__matmul__", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "linear"}
    | {"linalg_cholesky_ex", "linalg_solve_triangular", "linalg_qr", "linalg_matrix_exp"}
)
_NOTHING = contextlib.nullcontext()


def _converted(tree: Any, types: dict[torch.dtype, torch.dtype]) -> Any:
    if isinstance(tree, tuple | list):
        return type(tree)([_converted(x, types) for x in tree])
    return tree.to(types.get(tree.dtype, tree.dtype)) if isinstance(tree, Tensor) else tree


class _WideProducts(TorchFunctionMode):
    """TF32's switch belongs to the whole process, and could not be held for the backward pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = getattr(func, "__name__", "") in _PRODUCTS
        if is_product and any(getattr(x, "dtype", None) in _WIDER for x in args):
            return _converted(func(*_converted(args, _WIDER), **kwargs or {}), _NARROWER)
        return func(*args, **kwargs or {})


def _cuts_digits(kind: str) -> bool:
    if torch.compiler.is_compiling():
        # The compiler can read only this older switch.
        return kind != "cpu" and torch.backends.cuda.matmul.allow_tf32
    backend: Any = torch.backends.mkldnn if kind == "cpu" else torch.backends.cuda
    return backend.matmul.fp32_precision not in ("none", "ieee")


@contextlib.contextmanager
def _guarded(kind: str, casts: bool, cuts: bool) -> Iterator[None]:
    uncast = torch.autocast(kind, enabled=False) if casts else _NOTHING
    with uncast, _WideProducts() if cuts else _NOTHING:
        yield


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Within it, products keep their inputs' precision. The caller's settings stay as they are."""
    kind = device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    cuts = _cuts_digits(kind)
    return _guarded(kind, casts, cuts) if casts or cuts else _NOTHING


def in_full_precision[Method: Callable[..., Any]](method: Method) -> Method:
    """For a method whose first argument is a tensor, ``x``."""

    @functools.wraps(method)
    def run(self: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
        with full_precision(x.device):
            return method(self, x, *arguments, **options)

    return run  # type: ignore[return-value]
