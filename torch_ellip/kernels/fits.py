"""The kernels' entries: whole fits, their gradients, and the check of matrices.

Data is ``(B, K, p, p)`` matrices or ``(B, K, p)`` vectors, real or complex, in single or double
precision and in any layout. Other arrays have B rows, or one for all problems.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from .formulas import GAUSSIAN, TEXTURED, TYLER
from .launch import Listeners, Team, launch, piece, strided
from .plan import Shape
from .records import KNOWN

_MAX_ADJOINT_STEPS = 1000
# The largest c·p. Beyond it the lanes leave the cache, and BLAS is faster.
LARGEST_FIT = 128
# The largest p, real and complex, at which outer products sweep faster than vectors.
_LARGEST_OUTER = {"f": 5, "c": 6}
_ZERO = np.zeros((1, 1, 1), np.complex128)


class Inputs(NamedTuple):
    data: np.ndarray
    sample_weight: np.ndarray | None
    # The columns ``records.PARAMETERS``. An unknown has its start there.
    parameters: np.ndarray
    # Known, or starts; for a gradient, the solution.
    location: np.ndarray | None
    whitener: np.ndarray | None


class Model(NamedTuple):
    kind: int
    locates: int
    estimates_n: bool
    estimates_nu: bool


class Limits(NamedTuple):
    """What an answer must meet. The rest are declined."""

    tolerance: float
    max_iter: int
    largest_condition: float
    least_variance: float
    largest_variance: float
    # The asymmetry and indefiniteness that are put down to rounding; 0 for no check.
    rounding: float
    # The bounds on log(1 + d/ν).
    least_tails: float
    most_tails: float


class Outputs(NamedTuple):
    """Arrays to fill. Those that are None are not computed."""

    scatter: np.ndarray
    weights: np.ndarray
    location: np.ndarray | None
    whitener: np.ndarray | None
    forms: np.ndarray | None


class Terms(NamedTuple):
    """Each sample at the solution: its q, its factors in the two equations, and their slopes."""

    forms: np.ndarray
    weights: np.ndarray
    slopes: np.ndarray | None
    pulls: np.ndarray | None
    pull_slopes: np.ndarray | None
    # The weights' slopes in the coordinate of an estimated ν.
    tail_slopes: np.ndarray | None


class Cotangents(NamedTuple):
    scatter: np.ndarray | None
    location: np.ndarray | None
    forms: np.ndarray | None


class Gradients(NamedTuple):
    """Arrays to fill: in the data, and in ``Terms``' weights and pulls."""

    gradient: np.ndarray | None
    weight_gradient: np.ndarray | None
    pull_gradient: np.ndarray | None


def _shape(data: np.ndarray, matrices: bool, team: Team, *rows: str) -> Shape:
    (problems, count, p), c = data.shape[:3], 2 if data.dtype.kind == "c" else 1
    return Shape(problems, count, p, c, matrices, team.size, data.nbytes, rows)


@functools.cache
def _pieces(matrices: bool, *same: str, **named: str) -> dict[str, int]:
    """Addresses for the job's fields. Those in ``same`` have their pieces' names."""
    named |= {"sweep": "sweep_matrices" if matrices else "sweep_vectors"} | dict(zip(same, same))
    return {field: piece(name).address for field, name in named.items()}


def _fields(inputs: Inputs) -> dict[str, Any]:
    return {
        "data": strided(inputs.data, True),
        "sample_weight": strided(inputs.sample_weight, True),
        "parameters": strided(inputs.parameters),
        "given_location": strided(inputs.location),
        "given_whitener": strided(inputs.whitener),
    }


def fit(
    inputs: Inputs,
    model: Model,
    limits: Limits,
    outputs: Outputs,
    report: np.ndarray,
    team: Team,
    progress: Listeners,
) -> None:
    """Fill ``outputs``, and the columns ``records.REPORT``. Declined is 0 iterations."""
    shrinks = bool(np.count_nonzero(inputs.parameters[:, 1]))
    refines = model.estimates_n or model.estimates_nu
    data, fixes_scale = inputs.data, model.kind not in (TYLER, TEXTURED)
    few = data.shape[-1] <= _LARGEST_OUTER[data.dtype.kind]
    outer = data.ndim == 3 and few and model.locates == KNOWN and model.kind != GAUSSIAN
    optional = ("solve_scale",) * fixes_scale + ("refine",) * refines
    matrices, same = data.ndim == 4 or outer, ("weigh", "start_fit", "step_fit", "finish_fit")
    fields = _fields(inputs)
    fields.update(_pieces(matrices, *same, *optional, begin="begin_fit", advance="advance_fit"))
    fields.update(
        zip(model._fields + limits._fields, model + limits),
        outer=outer,
        fixes_scale=fixes_scale,
        shrinks=shrinks,
        checks=limits.rounding > 0,
        report=strided(report),
        scatter=strided(outputs.scatter),
        weights=strided(outputs.weights, True),
        location=strided(outputs.location),
        whitener=strided(outputs.whitener),
        forms=strided(outputs.forms, True),
    )
    rows = ["shares"] * (inputs.sample_weight is not None) + ["plain_forms"] * (shrinks and refines)
    launch(_shape(data, matrices, team, "forms", *rows), fields, team, progress)


def fit_gradient(
    inputs: Inputs,
    terms: Terms,
    cotangents: Cotangents,
    gradients: Gradients,
    fixes_scale: bool,
    locates: int,
    shrinks: bool,
    tolerance: float,
    team: Team,
) -> np.ndarray:
    """Fill ``gradients``. The parameters are ρ, and ν's coordinate's cotangent and curvature.

    Returns three columns: 1 where the solve did not end, the gradient in ρ, and that in ν's score.
    """
    report = np.empty((len(inputs.data), 3))
    # Strides of 0 read one zero for every entry.
    zeros = strided(_ZERO)[:3]
    matrices, names = inputs.data.ndim == 4, ("begin", "weigh", "advance")
    fields = _fields(inputs) | _pieces(matrices, **{name: f"{name}_adjoint" for name in names})
    fields.update(
        zip(terms._fields + gradients._fields, (strided(x, True) for x in terms + gradients)),
        scatter=zeros if cotangents.scatter is None else strided(cotangents.scatter),
        location=zeros if cotangents.location is None else strided(cotangents.location),
        form_gradient=strided(cotangents.forms, True),
        adjoint=True,
        fixes_scale=fixes_scale,
        locates=locates,
        shrinks=shrinks,
        estimates_nu=terms.tail_slopes is not None,
        tolerance=tolerance,
        max_iter=_MAX_ADJOINT_STEPS,
        report=strided(report),
    )
    rows = ["shares"] * (inputs.sample_weight is not None)
    launch(_shape(inputs.data, matrices, team, "terms", *rows), fields, team)
    return report


def screen(matrices: np.ndarray, rounding: float, team: Team) -> np.ndarray:
    """Which of ``(K, p, p)`` are finite, Hermitian, positive semidefinite and not zero."""
    sound, shape = np.empty((1, len(matrices)), np.float32), _shape(matrices[None], True, team)
    fields = {
        "sweep": piece("screen_large" if shape.screens_singly else "screen_matrices").address,
        "data": strided(matrices[None], True),
        "weights": strided(sound, True),
        "rounding": rounding,
    }
    launch(shape, fields, team)
    return sound[0] > 0
