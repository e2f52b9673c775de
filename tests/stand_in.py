"""A pretend GPU, on which the CPU runs the branches that CUDA would take.

Its tensors are on the "meta" device, and their values lie in a table of CPU memory. Like CUDA, it
refuses to mix devices, and cuts the digits of single-precision products when TF32 is allowed.
"""

import contextlib
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU, CPU = torch.device("meta"), torch.device("cpu")
MEMORY = {}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
WAITS = {"_local_scalar_dense", "nonzero", "equal", "_unique2", "masked_select"}
WAITS |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}
RESTRIDING = {"_unsafe_view", "set_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_"}


@dataclass
class Log:
    operations: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    # The number of matrices in each call of eigh.
    decompositions: list = field(default_factory=list)
    bytes_sent: int = 0


def laid_over(storage, like):
    x = torch.empty(0, dtype=like.dtype, device=storage.device)
    x.set_(storage, like.storage_offset(), like.shape, like.stride())
    x = torch._neg_view(x) if like.is_neg() else x
    return x.conj() if like.is_conj() else x


def remember(handle, values):
    MEMORY[handle._cdata] = values
    weakref.finalize(handle, MEMORY.pop, handle._cdata, None)


def fetched(x):
    handle = x.untyped_storage()
    if handle._cdata not in MEMORY:
        remember(handle, torch.UntypedStorage(handle.nbytes(), device=CPU).fill_(0))
    return laid_over(MEMORY[handle._cdata], x)


def placed(x):
    remember(
        handle := torch.UntypedStorage(x.untyped_storage().nbytes(), device=GPU),
        x.untyped_storage(),
    )
    return laid_over(handle, x)


def as_tf32(x):
    if x.dtype == torch.complex64:
        return torch.view_as_complex(as_tf32(torch.view_as_real(x.resolve_conj())))
    return (
        (x.resolve_neg().view(torch.int32) & -(2**13)).view(x.dtype)
        if x.dtype == torch.float32
        else x
    )


class Kernels(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        goal = kwargs.get("device") and torch.device(kwargs["device"])
        is_ours = goal == GPU or any(x.is_meta for x in given)
        if is_ours or name == "to":
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if not is_ours or op.is_view or name in RESTRIDING:
            return op(*args, **kwargs)
        self.check(name, args, given, goal)
        values = {id(x): fetched(x) for x in given if x.is_meta}
        on_cpu = tree_map_only(Tensor, lambda x: values.get(id(x), x), (args, kwargs))
        if name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            on_cpu = tree_map_only(Tensor, as_tf32, on_cpu)
        result = op(*on_cpu[0], **on_cpu[1] | ({"device": CPU} if goal else {}))
        if goal == CPU or (name == "copy_" and not args[0].is_meta):
            return result
        written = {id(values[id(x)]): x for x in given if x.is_meta}
        return tree_map_only(
            Tensor, lambda x: written[id(x)] if id(x) in written else placed(x), result
        )

    def check(self, name, args, given, goal):
        strays = [x for x in given if not x.is_meta and x.ndim]
        if name in ("_to_copy", "copy_"):
            self.log.bytes_sent += sum(x.nbytes for x in strays)
        elif "index" in name and "select" not in name and args[0].is_meta:
            assert not any(x.is_floating_point() for x in strays), f"{name} mixes devices"
        elif not (name.startswith("new_") or name.endswith("_like")):
            assert not strays, f"{name} mixes devices"
        masks = name == "index" and any(getattr(x, "dtype", None) == torch.bool for x in args[1])
        self.log.operations.append(name)
        self.log.waits += [name] * (name in WAITS or masks or goal == CPU)
        if name == "_linalg_eigh":
            self.log.decompositions.append(args[0].shape[:-2].numel())


class Literals(TorchFunctionMode):
    """On the meta device, torch drops Python's numbers before any kernel sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, first = kwargs or {}, args[0] if args else None
        is_ours = isinstance(first, Tensor) and first.is_meta
        if function is Tensor.new_tensor and is_ours:
            return torch.tensor(args[1], **{"dtype": first.dtype} | kwargs, device=CPU).to(GPU)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") in (GPU, "meta"):
            return function(*args, **kwargs | {"device": None}).to(GPU)
        if is_ours and function is Tensor.__setitem__ and not isinstance(args[2], Tensor):
            args = *args[:2], first.new_full((), args[2])
        if is_ours and function in (Tensor.__format__, Tensor.tolist):
            args = first.cpu(), *args[1:]
        return function(*args, **kwargs)


@contextlib.contextmanager
def pretend_gpu():
    with Literals(), Kernels(log := Log()):
        yield log


@contextlib.contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
