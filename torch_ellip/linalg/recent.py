"""Eigendecompositions of matrices that were just built from them.

ReEig's output is nearly always LogEig's input, and the second need not decompose it again.
"""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .basics import is_traced

# An entry lives as long as its matrix. As in autograd, the version counter shows any change.
_KNOWN = WeakTensorKeyDictionary()


def _is_tracked(x: Tensor) -> bool:
    return not (is_traced() or x.is_inference())


def remember(x: Tensor, values: Tensor, vectors: Tensor) -> None:
    if _is_tracked(x):
        _KNOWN[x] = x._version, values, vectors


def recall(x: Tensor) -> tuple[Tensor, Tensor] | None:
    known = _KNOWN.get(x) if _is_tracked(x) and len(_KNOWN) else None
    if known is None or known[0] != x._version:
        return None
    return known[1].detach(), known[2].detach()
