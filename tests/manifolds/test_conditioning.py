"""Geometry between points that are ill-conditioned, or far apart."""

import mpmath
import pytest
import torch
from support import F32, F64, assert_close, double, spd

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")


@pytest.mark.parametrize(("kind", "condition"), [(F32, 1e6), (F64, 1e12)])
@pytest.mark.parametrize("tracked", [False, True])
def test_distance_between_ill_conditioned_points(kind, condition, tracked):
    x, y = (spd(5, dtype=kind, condition=condition).requires_grad_(tracked) for _ in range(2))
    with mpmath.workdps(60):
        values = mpmath.eig(
            mpmath.matrix(x.tolist()) ** -1 * mpmath.matrix(y.tolist()), right=False
        )
        expected = float(mpmath.norm([mpmath.log(value) for value in values]))
    assert_close(te.manifolds.PositiveDefinite().dist(x, y), expected, 1e-5)


def test_frechet_mean_of_distant_points(dtype):
    manifold, points = te.manifolds.PositiveDefinite(), spd(10, 4, 12, dtype=dtype, condition=1e6)
    whitener = te.linalg.invsqrtm(manifold.frechet_mean(points)).unsqueeze(1)
    assert te.linalg.logm(whitener @ points @ whitener).mean(1).abs().max() < 1e-6


@pytest.mark.parametrize(("kind", "condition"), [(F32, 1e5), (F64, 1e10)])
def test_gradient_of_a_distance_between_ill_conditioned_points(kind, condition):
    """The distance is symmetric, so its gradient is the same in either place."""
    x, y = (spd(8, 4, dtype=kind, condition=condition).requires_grad_() for _ in range(2))
    dist = te.manifolds.PositiveDefinite().dist
    first, second = (torch.autograd.grad(d.sum(), x)[0] for d in (dist(x, y), dist(y, x)))
    assert_close(first, second, 1e-4)
    wide = double(x)
    assert_close(first, torch.autograd.grad(dist(wide, double(y)).sum(), wide)[0], 1e-4)
