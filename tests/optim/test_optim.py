import copy
import io

import pytest
import torch
from support import (
    F32,
    F64,
    STUDENT,
    assert_close,
    assert_same_scatter,
    forms,
    matrices,
    spd,
    vectors,
)

import torch_ellip as te
from torch_ellip._geoopt import ManifoldParameter
from torch_ellip.optim import RiemannianAdam, RiemannianCG

geoopt = pytest.importorskip("geoopt")
RULES = ["hestenes-stiefel", "polak-ribiere", "fletcher-reeves"]


def closure_of(loss, optimizer, values=None):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        if values is not None:
            values.append(value.item())
        return value.item()

    return closure


def minimize(loss, params, **options):
    optimizer = RiemannianCG(params, **{"max_iter": 2000} | options)
    optimizer.step(closure_of(loss, optimizer))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("restart", [None, 6])
def test_rosenbrock(rule, restart):
    x = torch.tensor([-1.2, 1.0, 0.5], dtype=F64, requires_grad=True)
    minimize(lambda: rosenbrock(x), [x], rule=rule, restart=restart)
    assert_close(x, 1, 1e-9)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_reaches_rounding_past_where_values_stall(scale, dtype):
    S = matrices(50, 4, dtype=dtype)
    manifold = te.manifolds.EllipticalWishartManifold(10, STUDENT)
    center = ManifoldParameter(torch.eye(4, dtype=dtype), manifold)
    minimize(lambda: -scale * te.EllipticalWishart(10, center, STUDENT).log_prob(S).sum(), [center])
    assert_same_scatter(center, te.fit_wishart(S, 10, STUDENT, tol=1e-14).center, 1e-10)


def test_mixed_parameters_in_groups(dtype):
    X = vectors(40, 3, dtype=dtype) + 2
    location = torch.zeros(3, dtype=dtype, requires_grad=True)
    scatter = ManifoldParameter(torch.eye(3, dtype=dtype), te.manifolds.PositiveDefinite())
    frozen, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    groups = [{"params": [location, unused], "lr": 0.3}, {"params": [scatter]}]
    groups.append({"params": [frozen], "lr": 0})
    minimize(lambda: frozen.sum() - te.Elliptical(location, scatter).log_prob(X).mean(), groups)
    assert_close(location, X.mean(0), 1e-6)
    assert_close(scatter, X.T.cov(correction=0), 1e-6)
    assert frozen.tolist() == unused.tolist() == [1, 1]


def test_backs_off_from_a_loss_that_is_not_finite():
    x = torch.tensor([1e-3, 5e-3], dtype=F64, requires_grad=True)
    minimize(lambda: (1e4 * x - x.log()).sum(), [x])
    assert_close(x, 1e-4, 1e-9)


def test_state_dict_resumes_the_same_path():
    x = torch.tensor([-1.2, 1.0, 0.5], dtype=F64, requires_grad=True)
    optimizer, file = RiemannianCG([x], max_iter=4), io.BytesIO()
    optimizer.step(closure_of(lambda: rosenbrock(x), optimizer))
    torch.save(optimizer.state_dict(), file)
    y = copy.deepcopy(x)
    resumed = RiemannianCG([y])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    optimizer.step(closure_of(lambda: rosenbrock(x), optimizer))
    resumed.step(closure_of(lambda: rosenbrock(y), resumed))
    assert torch.equal(x, y)


@pytest.mark.filterwarnings("ignore")  # geoopt's line search emits many.
@pytest.mark.parametrize("problem", ["sphere", "stiefel", "canonical stiefel"])
def test_needs_no_more_evaluations_than_geoopt(problem):
    matrix = spd(20, condition=100)
    columns = 1 if problem == "sphere" else 3
    least = torch.linalg.eigvalsh(matrix)[:columns].sum().item()
    start = torch.linalg.qr(torch.randn(20, columns, dtype=F64)).Q.squeeze(-1)
    manifold = geoopt.Sphere() if columns == 1 else geoopt.Stiefel(canonical="canonical" in problem)

    def evaluations(build, most):
        x, values = ManifoldParameter(start.clone(), manifold), []
        optimizer = build([x])
        closure = closure_of(lambda: (x * (matrix @ x)).sum(), optimizer, values)
        while len(values) < most and min(values, default=1e9) > least + 1e-9:
            optimizer.step(closure)
        return next((i for i, value in enumerate(values) if value <= least + 1e-9), most)

    ours = evaluations(RiemannianCG, 1000)
    assert ours < 1000
    for rule in ("pr", "fr"):
        theirs = evaluations(lambda p: geoopt.optim.RiemannianLineSearch(p, cg_method=rule), ours)  # noqa: B023
        assert ours <= theirs


@pytest.mark.parametrize("method", ["cg", "adam"])
def test_a_users_loss_on_the_product_manifold(method, dtype):
    X, M = vectors(20, 2, dtype=dtype), te.manifolds.CompoundGaussianManifold(2, 20)
    parts = X.mean(0), torch.ones(20, dtype=F64), torch.eye(2, dtype=dtype)
    point = ManifoldParameter(M.pack_point(*parts), M)

    def loss():
        location, textures, scatter = M.unpack_tensor(point)
        return (2 * textures.log() + (forms(X, location, scatter) + 1) / textures).sum()

    if method == "cg":
        minimize(loss, [point])
    else:
        optimizer = RiemannianAdam([point], lr=0.1, betas=(0.9, 0.95))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        for _ in range(800):
            optimizer.step(closure_of(loss, optimizer))
            schedule.step()
    fit = te.fit_compound_gaussian(X, 1.0)
    for found, expected in zip(M.unpack_tensor(point), (fit.location, fit.textures, fit.scatter)):
        assert_close(found, expected, 1e-7 if method == "cg" else 1e-3)


def test_misuse_is_named():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(te.InputError, match="backward"):
        RiemannianCG([x]).step(lambda: x.sum())
    with pytest.raises(te.InputError, match="starting point"):
        minimize(lambda: (-x).log().sum(), [x])
    with pytest.raises(te.InputError, match="rule must be"):
        RiemannianCG([x], rule="newton")


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_conjugate_gradient_from_far_away(scale):
    target = scale * spd(2, dtype=F32)
    x = ManifoldParameter(torch.eye(2), te.manifolds.PositiveDefinite())
    optimizer = te.optim.RiemannianCG([x], max_iter=500)

    def closure():
        loss = x.logdet() + torch.linalg.solve(x, target).trace()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert_same_scatter(x.detach(), target, 1e-4)


def test_conjugate_gradient_says_whether_it_converged():
    x, matrix = torch.ones(20, dtype=F64, requires_grad=True), spd(20, condition=1e3)
    optimizer, seen = te.optim.RiemannianCG([x], max_iter=15, tol=1e-6), []

    def closure():
        (loss := x @ matrix @ x).backward()
        return loss

    while not optimizer.converged:
        optimizer.step(closure)
        seen.append(float((matrix @ x.detach()).norm()))
    assert len(seen) > 1 and seen[-1] <= 1e-6 * matrix.sum(1).norm() < seen[-2]
