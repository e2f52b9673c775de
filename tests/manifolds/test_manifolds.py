"""One conformance suite over every manifold, then what is particular to some."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import scipy.linalg
import torch
from support import (
    C64,
    F32,
    F64,
    STUDENT,
    CustomStudent,
    array,
    assert_close,
    assert_same_scatter,
    double,
    gradcheck,
    spd,
    sym,
    unit_determinant,
)

import torch_ellip as te
from torch_ellip._geoopt import ManifoldParameter, ManifoldTensor, RiemannianAdam
from torch_ellip.manifolds import (
    ComplexEuclidean,
    CompoundGaussianManifold,
    EllipticalWishartManifold,
    Positive,
    PositiveDefinite,
    Stiefel,
    UnitDeterminant,
)

pytestmark = pytest.mark.usefixtures("both_paths")

CONES = {
    "PositiveDefinite": (PositiveDefinite(), (3, 3)),
    "Student": (EllipticalWishartManifold(8, STUDENT), (3, 3)),
    "Kotz": (EllipticalWishartManifold(5, te.Kotz(2, 2, 0.3)), (3, 3)),
    "custom": (EllipticalWishartManifold(8, CustomStudent(4.0)), (3, 3)),
    "UnitDeterminant": (UnitDeterminant(), (3, 3)),
}
GEODESIC = CONES | {
    "Positive": (Positive(1), (4,)),
    "ComplexEuclidean": (ComplexEuclidean(1), (4,)),
    "Compound": (CompoundGaussianManifold(2, 3), (9,)),
}
ALL = GEODESIC | {"Stiefel": (Stiefel(), (5, 2))}


class Case(NamedTuple):
    M: object
    x: torch.Tensor
    y: torch.Tensor
    u: torch.Tensor
    v: torch.Tensor


@pytest.fixture
def case(request, dtype):
    M, shape = ALL[request.param]
    x, y = (M.random(2, *shape, dtype=dtype).detach().as_subclass(torch.Tensor) for _ in "xy")
    return Case(M, x, y, *(M.proju(x, torch.randn_like(x)) / 3 for _ in "uv"))


def over(table):
    return pytest.mark.parametrize("case", table, indirect=True)


def test_the_suite_covers_every_manifold():
    assert {type(M).__name__ for M, _ in ALL.values()} == set(te.manifolds.__all__)


@over(ALL)
def test_points_and_vectors_pass_the_checks(case):
    M, x, _, u, _ = case
    assert M.check_point_on_manifold(x) and M.check_vector_on_tangent(x, u)
    assert M.check_point_on_manifold(M.projx(torch.randn_like(x)))
    assert not M.check_point_on_manifold(x * math.nan)
    assert_close(M.projx(x), x, 1e-13)
    assert_close(M.proju(x, u), u, 1e-13)
    assert M.projx(x).is_contiguous()


@over(ALL)
def test_inner_product_is_real_symmetric_and_broadcasts(case):
    M, x, _, u, v = case
    assert M.inner(x, u=u, v=v).dtype == F64 and M.inner(x, u).shape == (2,)
    assert_close(M.inner(x, u, v), M.inner(x, v, u), 1e-13)
    assert_close(M.norm(x, u).square(), M.inner(x, u, u), 1e-13)
    assert M.inner(x, u, keepdim=True).shape == (2,) + (1,) * (x.ndim - 1)
    assert_close(ManifoldTensor(x, manifold=M).inner(u, v), M.inner(x, u, v), 1e-13)


@over(ALL)
def test_gradient_represents_the_derivative(case):
    M, x, y, u, _ = case

    def loss(point):
        return (point * y).real.sin().sum()

    leaf = x.clone().requires_grad_()
    gradient = M.egrad2rgrad(x, torch.autograd.grad(loss(leaf), leaf)[0])
    assert M.check_vector_on_tangent(x, gradient)
    slope = (loss(M.retr(x, 1e-5 * u)) - loss(M.retr(x, -1e-5 * u))) / 2e-5
    assert_close(M.inner(x, gradient, u).sum(), slope, 1e-7)


@over(ALL)
def test_order_of_the_retraction(case):
    M, x, _, u, _ = case
    assert M.check_point_on_manifold(M.retr(x, -20 * u))
    errors = [(M.retr(x, t * u) - M.expmap(x, t * u)).abs().max() for t in (1e-2, 1e-3)]
    if isinstance(M, ComplexEuclidean):
        assert max(errors) == 0
    else:
        slope = math.log10(errors[0] / errors[1])
        assert slope == pytest.approx(2 if isinstance(M, Stiefel) else 3, abs=0.05)


@over(ALL)
def test_fused_step_is_retraction_then_transport(case):
    M, x, _, u, v = case
    y, moved = M.retr_transp(x, u, v)
    assert_close(y, M.retr(x, u), 1e-13)
    assert_close(moved, M.transp(x, y, v), 1e-12)
    assert M.check_vector_on_tangent(y, moved)


@over(GEODESIC)
def test_transport_is_a_parallel_isometry(case):
    M, x, y, u, v = case
    assert_close(M.inner(y, M.transp(x, y, u), M.transp(x, y, v)), M.inner(x, u, v), 1e-11)
    assert_close(M.transp(x, y, M.logmap(x, y)), -M.logmap(y, x), 1e-11)


@over(GEODESIC)
def test_exp_and_log_are_inverses(case):
    M, x, y, u, _ = case
    assert_close(M.expmap(x, M.logmap(x, y)), y, 1e-12)
    assert_close(M.logmap(x, M.expmap(x, u)), u, 1e-11)
    assert_close(M.dist(x, y), M.norm(x, M.logmap(x, y)), 1e-12)
    assert_close(M.dist(x, M.geodesic(0.3, x, y)), 0.3 * M.dist(x, y), 1e-12)
    assert_close(M.geodesic(torch.tensor([0.0, 1.0]), x, y), torch.stack([x[0], y[1]]), 1e-12)


@over(GEODESIC)
def test_gradients_at_zero_distance_are_zero(case):
    M, x, *_ = case
    leaf, zero = x.clone().requires_grad_(), torch.zeros_like(x).requires_grad_()
    (M.dist(leaf, x) + M.dist2(x, leaf) + M.norm(leaf, zero)).sum().backward()
    assert not leaf.grad.any() and not zero.grad.any()


@over(CONES)
def test_congruence_invariance(case):
    M, x, y, u, v = case
    a = torch.randn_like(x)
    a = unit_determinant(a) * (1 if isinstance(M, UnitDeterminant) else 1e-13)

    def act(z):
        return sym(a @ z @ a.mH)

    assert_close(M.dist(act(x), act(y)), M.dist(x, y), 1e-9)
    assert_close(M.inner(act(x), act(u), act(v)), M.inner(x, u, v), 1e-9)
    assert_close(M.retr(act(x), act(u)), act(M.retr(x, u)), 1e-9)
    assert_close(M.transp(act(x), act(y), act(v)), act(M.transp(x, y, v)), 1e-9)
    assert M.check_point_on_manifold(act(x))


@over(CONES)
@pytest.mark.parametrize("ties", [False, True])
def test_every_operation_is_differentiable(case, ties):
    M, x, y, u, v = case
    if ties:
        x = torch.eye(3, dtype=x.dtype).expand_as(x)
        y, u = 2 * x, 0 * u

    def everything(*arguments):
        x, y, u, v = map(sym, arguments)
        return (
            *(M.dist(x, y), M.logmap(x, y), M.logmap(x, x), M.expmap(x, u), M.transp(x, y, v)),
            *(M.geodesic(0.3, x, y), M.inner(x, u, v), M.egrad2rgrad(x, v), M.projx(x)),
            *M.retr_transp(x, u, v),
        )

    assert gradcheck(everything, x, y, u, v)


@pytest.mark.parametrize("shape", [(3, 5), (1000, 3), (40, 22)])
@pytest.mark.parametrize("condition", [2, 1e4])
def test_operations_match_scipy(shape, condition, dtype, two_threads):
    x, y = (spd(*shape, dtype=dtype, condition=condition) for _ in "xy")
    M, a, b = PositiveDefinite(), array(x[-1]), array(y[-1])
    u = M.logmap(x, y)
    assert_close(M.dist(x, y)[-1], np.linalg.norm(np.log(scipy.linalg.eigvalsh(b, a))), 1e-9)
    assert_close(a @ scipy.linalg.expm(np.linalg.solve(a, array(u[-1]))), b, 1e-7)
    assert_close(M.expmap(x, u), y, 1e-7)
    root = scipy.linalg.sqrtm(b @ np.linalg.inv(a))
    assert_close(M.transp(x, y, u)[-1], root @ array(u[-1]) @ root.conj().T, 1e-7)


@pytest.mark.parametrize("scale", [1e-26, 1e12])
@pytest.mark.parametrize("shape", [(3, 5), (1000, 3), (40, 22)])
def test_single_precision_in_any_units(scale, shape, single):
    M = EllipticalWishartManifold(30, STUDENT)
    x, y = (spd(*shape, dtype=single) for _ in "xy")
    a, b, u = double(x), double(y), y - x
    assert_close(M.dist(x * scale, y * scale), M.dist(a, b), 1e-5)
    assert_close(M.logmap(x * scale, y * scale) / scale, M.logmap(a, b), 1e-5)
    assert_close(M.expmap(x * scale, u * scale) / scale, M.expmap(a, b - a), 1e-5)
    assert_close(M.transp(x * scale, y * scale, u * scale) / scale, M.transp(a, b, b - a), 1e-5)


@pytest.mark.parametrize("shape", [(2, 6, 4), (2, 900, 3), (1, 30, 12)])
@pytest.mark.parametrize("condition", [3, 1e6])
def test_frechet_mean_zeroes_the_weighted_logarithms(shape, condition, dtype):
    M, points = PositiveDefinite(), spd(*shape, dtype=dtype, condition=condition)
    points = points * torch.randn(shape[:2], dtype=F64).mul(5).exp()[..., None, None]
    weights = torch.rand(shape[:2], dtype=F64)
    mean = M.frechet_mean(points, weights)
    pull = (M.logmap(mean[:, None], points) * weights[..., None, None]).sum(1)
    assert (M.norm(mean, pull) / weights.sum(1)).max() < 1e-7


def test_frechet_mean_of_two_lies_on_their_geodesic(dtype):
    M, points = PositiveDefinite(), spd(2, 4, dtype=dtype)
    assert_same_scatter(M.frechet_mean(points, [3, 1]), M.geodesic(0.25, *points), 1e-8)
    weights = torch.rand(2, dtype=F64)
    assert gradcheck(lambda x, w: M.frechet_mean(sym(x), w, tol=1e-13), points, weights)


def test_metric_is_differentiable_in_its_parameters():
    x, y = spd(3), spd(3)

    def dist(n, nu):
        return EllipticalWishartManifold(n, te.StudentT(nu)).dist(x, y)

    assert gradcheck(dist, *torch.tensor([8.0, 4.0], dtype=F64))


def test_unpacked_textures_are_real(dtype):
    M = CompoundGaussianManifold(2, 3)
    parts = (
        torch.randn(2, dtype=dtype),
        torch.rand(3, dtype=F64),
        unit_determinant(spd(2)).to(dtype),
    )
    for found, given in zip(M.unpack_tensor(M.pack_point(*parts)), parts):
        assert found.dtype == given.dtype and torch.equal(found, given)


@pytest.mark.parametrize("single", [C64, pytest.param(F32, marks=pytest.mark.exhaustive)], ids=str)
def test_determinant_stays_one_over_many_single_precision_steps(single):
    x = ManifoldParameter(torch.eye(4, dtype=single), UnitDeterminant())
    optimizer, target = RiemannianAdam([x], lr=1e-2), spd(4, dtype=single)
    for noise in torch.randn(10_000, 4, 4, dtype=single):
        x.grad = x.detach() - target + noise
        optimizer.step()
    assert x.dtype.to_real() == F32 and abs(torch.linalg.det(double(x.detach())) - 1) < 1e-5


def test_transport_never_drops_an_imaginary_part():
    x, y, v = spd(3), spd(3), spd(3, dtype=torch.complex128)
    transp = te.manifolds.PositiveDefinite().transp
    assert_close(transp(x, y, v), transp(x.to(v.dtype), y.to(v.dtype), v), 1e-13)
