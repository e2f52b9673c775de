"""The kernels' entries: whole fits, their gradients, and the check of matrices.

Data is ``(B, K, p, p)`` matrices or ``(B, K, p)`` vectors, real or complex, in single or double
precision and in any layout. Other arrays have B rows, or one for all problems.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from .formulas import GAUSSIAN, TEXTURED, TYLER
from .launch import Listeners, Team, launch, piece
from .plan import Shape
from .records import KNOWN, Job

_MAX_ADJOINT_STEPS = 1000
# The largest c·p. Beyond it the lanes leave the cache, and BLAS is faster.
LARGEST_FIT = 128
# The largest p, real and complex, at which outer products sweep faster than vectors.
_LARGEST_OUTER = {"f": 5, "c": 6}
# Strides of 0 read one zero for every entry.
_ZEROS = np.broadcast_to(np.zeros((), np.complex128), (2, 2, 2))


class Inputs(NamedTuple):
    data: np.ndarray
    sample_weight: np.ndarray | None
    # The columns ``records.PARAMETERS``. An unknown has its start there.
    parameters: np.ndarray
    # Known, or starts; for a gradient, the solution.
    given_location: np.ndarray | None
    given_whitener: np.ndarray | None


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
    # Of the unshrunk samples, for a shrunk fit with unknowns.
    plain_forms: np.ndarray | None


class Terms(NamedTuple):
    """Each sample at the solution: its q, its factors in the two equations, and their slopes."""

    forms: np.ndarray
    weights: np.ndarray
    slopes: np.ndarray | None
    pulls: np.ndarray | None
    pull_slopes: np.ndarray | None
    # Two columns for each unknown: the weights' slopes in it, and its slopes in the plain forms.
    unknown_terms: np.ndarray | None


class Cotangents(NamedTuple):
    scatter: np.ndarray | None
    location: np.ndarray | None
    form_gradient: np.ndarray | None


class Gradients(NamedTuple):
    """Arrays to fill: in the data, and in ``Terms``' weights and pulls."""

    gradient: np.ndarray | None
    weight_gradient: np.ndarray | None
    pull_gradient: np.ndarray | None


def _shape(data: np.ndarray, matrices: bool, team: Team, *rows: str) -> Shape:
    (problems, count, p), c = data.shape[:3], 2 if data.dtype.kind == "c" else 1
    return Shape(problems, count, p, c, matrices, team.size, data.nbytes, rows)


def _options(matrices: bool, pieces: dict[str, str], **options: Any) -> Job:
    pieces = pieces | {"sweep": "sweep_matrices" if matrices else "sweep_vectors"}
    return Job(**{field: piece(name).address for field, name in pieces.items()}, **options)


@functools.lru_cache(maxsize=64)
def _fit_options(model: Model, limits: Limits, matrices: bool, outer: bool, shrinks: bool) -> Job:
    fixes_scale, refines = (
        model.kind not in (TYLER, TEXTURED),
        model.estimates_n or model.estimates_nu,
    )
    names = ["weigh", "start_fit", "step_fit", "finish_fit"]
    names += ["solve_scale"] * fixes_scale + ["refine"] * refines
    pieces = dict(zip(names, names), begin="begin_fit", advance="advance_fit")
    options = {"outer": outer, "fixes_scale": fixes_scale, "checks": limits.rounding > 0}
    return _options(
        matrices, pieces, shrinks=shrinks, **options, **model._asdict(), **limits._asdict()
    )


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
    data, shrinks = inputs.data, bool(np.count_nonzero(inputs.parameters[:, 1]))
    few = data.shape[-1] <= _LARGEST_OUTER[data.dtype.kind]
    outer = data.ndim == 3 and few and model.locates == KNOWN and model.kind != GAUSSIAN
    matrices = data.ndim == 4 or outer
    options = _fit_options(model, limits, matrices, outer, shrinks)
    rows = ["shares"] * (inputs.sample_weight is not None)
    rows += ["plain_forms"] * bool(shrinks and options.refine)
    arrays = zip((*inputs._fields, *outputs._fields, "report"), (*inputs, *outputs, report))
    launch(_shape(data, matrices, team, "forms", *rows), options, arrays, team, progress)


def fit_gradient(
    inputs: Inputs,
    terms: Terms,
    cotangents: Cotangents,
    gradients: Gradients,
    fixes_scale: bool,
    locates: int,
    shrinks: bool,
    estimates_n: bool,
    tolerance: float,
    team: Team,
) -> np.ndarray:
    """Fill ``gradients``. The parameters are ρ, then each unknown's cotangent and slope in log det.

    The columns returned are 1 where the solve did not end, and the gradients in ρ and the unknowns.
    """
    unknowns, matrices = inputs.parameters.shape[1] // 2, inputs.data.ndim == 4
    report = np.empty((len(inputs.data), 2 + unknowns))
    pieces = {name: f"{name}_adjoint" for name in ("begin", "weigh", "advance")}
    options = _options(
        matrices,
        pieces | {"add_inverse": "add_inverse"} if estimates_n else pieces,
        adjoint=True,
        fixes_scale=fixes_scale,
        locates=locates,
        shrinks=shrinks,
        unknowns=unknowns,
        tolerance=tolerance,
        max_iter=_MAX_ADJOINT_STEPS,
    )
    # A cotangent that is given replaces these zeros.
    arrays = [("report", report), ("scatter", _ZEROS), ("location", _ZEROS[0])]
    for record in (inputs, terms, cotangents, gradients):
        arrays += zip(record._fields, record)
    rows = ["shares"] * (inputs.sample_weight is not None) + ["unknown_terms"] * bool(unknowns)
    launch(_shape(inputs.data, matrices, team, "terms", *rows), options, arrays, team)
    return report


def screen(matrices: np.ndarray, rounding: float, team: Team) -> np.ndarray:
    """Which of ``(K, p, p)`` are finite, Hermitian, positive semidefinite and not zero."""
    sound, shape = np.empty((1, len(matrices)), np.float32), _shape(matrices[None], True, team)
    sweep = piece("screen_large" if shape.screens_singly else "screen_matrices")
    options = Job(sweep=sweep.address, rounding=rounding)
    launch(shape, options, [("data", matrices[None]), ("weights", sound)], team)
    return sound[0] > 0
