"""The fast path of ``gradients`` for matrices, a known family and no shrinkage.

There the Jacobian is the likelihood's Hessian, two passes that need no autograd graph. On a small
batch, walking that graph costs several times the arithmetic.
"""

import torch
from torch import Tensor

from ..linalg.basics import (
    add_identity,
    congruence,
    field_view,
    hermitian,
    real_entries,
    trace,
)
from ..linalg.factor import nudge
from ..solver.implicit import root_offset, solve_linear
from .matrix_samples import MatrixSamples
from .problem import SMALLEST_FORM, Estimate, Problem
from .samples import Frame


def applies(problem: Problem, coordinates: Tensor | None) -> bool:
    plain = coordinates is None and problem.shrinkage is None
    return plain and isinstance(problem.samples, MatrixSamples)


def _solve_hessian(
    problem: Problem, estimate: Estimate, target: Tensor, tolerance: Tensor | float
) -> Tensor:
    """Solve v + (c/n)·mean(u′(q)·⟨S, v⟩·S) = target, with S whitened."""
    samples, whitener, d = problem.samples, estimate.frame.whitener, problem.d
    assert isinstance(samples, MatrixSamples)
    with torch.enable_grad():
        q = estimate.forms.clamp_min(SMALLEST_FORM).requires_grad_()
        influence = q * problem.family.weight(q, d)
        (rate,) = torch.autograd.grad(influence.sum(), q)
    bend = (rate - influence / q) / q * (samples.share * (samples.c**2 * samples.p) / d)
    # The identity is nearly an eigenvector, whose eigenvalue is tiny for heavy tails.
    boost = (d / samples.mean(q * rate) - 1.0).squeeze(-1) / samples.p

    def scaled(entries: Tensor) -> Tensor:
        v = field_view(entries, samples.c == 2).view(whitener.shape)
        return add_identity(v, trace(v) * boost)

    def hessian(entries: Tensor) -> Tensor:
        v = scaled(entries)
        overlaps = samples.inner_products(congruence(whitener.mH, v))
        return real_entries(v + congruence(whitener, samples.sum(bend * overlaps)))

    return hermitian(scaled(solve_linear(hessian, real_entries(hermitian(target)), tolerance)))


def differentiable_center(problem: Problem, estimate: Estimate, tolerance: Tensor | float) -> Frame:
    samples, frame = problem.samples, estimate.frame
    assert problem.n is not None
    q = problem.forms(frame, samples.view(frame)).clamp_min(SMALLEST_FORM)
    weights = problem.family.weight(q, problem.d) * (samples.share / problem.n)
    # The equation is that this equals the whitened centre.
    value = congruence(frame.whitener, samples.sum(weights))

    def adjoint(target: Tensor) -> Tensor:
        return _solve_hessian(problem, estimate, target, tolerance)

    return Frame(nudge(frame.whitener, root_offset(value, adjoint, samples.ranks)))
