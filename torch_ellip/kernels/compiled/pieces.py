"""Compile each piece on its first use, or load it from the disk.

Pieces call one another by address. So a fit compiles only those that it needs, and LLVM optimizes
each of them once.
"""

import functools
import hashlib
import importlib
import types
from pathlib import Path
from typing import Any

import numba

from .lanes import SINGLE
from .memory import GRID, INT, JOB, RUN, STEP, WORK

# The pieces of a fit, by module. Those of a program are all in ``steps``.
_OF_FITS = {
    "driver": "drive",
    "fit": "begin_fit advance_fit start_fit step_fit",
    "finish": "finish_fit",
    "weights": "solve_scale weigh",
    "unknowns": "refine",
    "matrices": "sweep_matrices",
    "screens": "screen_matrices screen_large",
    "vectors": "sweep_vectors",
    "adjoint": "begin_adjoint advance_adjoint",
    "adjoint_weights": "weigh_adjoint add_inverse",
}


@functools.cache
def _digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def compile_piece(name: str, single: bool) -> Any:
    """A ``cfunc``, whose ``address`` holds for as long as it lives."""
    module = next((key for key, names in _OF_FITS.items() if name in names.split()), "steps")
    source = getattr(importlib.import_module(f".{module}", __package__), name)
    function = types.FunctionType(source.__code__, source.__globals__)
    # Numba's cache watches only the function's own file, but goes by its name.
    function.__qualname__ = f"{name}_{32 if single else 64}_{_digest()}"
    if name.startswith("drive"):
        signature = numba.void(JOB if module == "driver" else RUN)
    elif module == "steps":
        signature = INT(RUN, STEP, SINGLE[GRID] if single else GRID, INT)
    else:
        signature = INT(JOB, WORK, WORK, INT, INT)
    try:
        return numba.cfunc(signature, error_model="numpy", cache=True)(function)
    except (RuntimeError, OSError):
        # Neither the installation nor the user's cache folder can be written.
        return numba.cfunc(signature, error_model="numpy")(function)
