"""Compile each piece on its first use, or load it from the disk.

Pieces call one another by address. So a fit compiles only those that it needs, and LLVM optimizes
each of them once.
"""

import hashlib
import types
from pathlib import Path
from typing import Any

import numba

from . import (
    adjoint,
    adjoint_weights,
    driver,
    finish,
    fit,
    matrices,
    screens,
    unknowns,
    vectors,
    weights,
)
from .memory import INT, JOB, WORK

_PIECES: tuple[Any, ...] = (
    driver.drive,
    fit.begin_fit,
    fit.advance_fit,
    fit.start_fit,
    fit.step_fit,
    finish.finish_fit,
    weights.solve_scale,
    weights.weigh,
    unknowns.refine,
    matrices.sweep_matrices,
    screens.screen_matrices,
    screens.screen_large,
    vectors.sweep_vectors,
    adjoint.begin_adjoint,
    adjoint.advance_adjoint,
    adjoint_weights.weigh_adjoint,
    adjoint_weights.add_inverse,
)


def _digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def compile_piece(name: str) -> Any:
    """A ``cfunc``, whose ``address`` holds for as long as it lives."""
    source = next(piece for piece in _PIECES if piece.__name__ == name)
    function = types.FunctionType(source.__code__, source.__globals__)
    # Numba's cache watches only the function's own file, but goes by its name.
    function.__qualname__ = f"{name}_{_digest()}"
    signature = numba.void(JOB) if source is driver.drive else INT(JOB, WORK, WORK, INT, INT)
    try:
        return numba.cfunc(signature, error_model="numpy", cache=True)(function)
    except (RuntimeError, OSError):
        # Neither the installation nor the user's cache folder can be written.
        return numba.cfunc(signature, error_model="numpy")(function)
