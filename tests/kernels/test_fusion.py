"""Each fused formula in its kernel against the same formula in torch, and the calls around them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from paths import all_in_kernels, all_in_torch
from support import C64, C128, F32, F64, STUDENT, assert_close, double, matrices, spd, sym, vectors
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torch_ellip as te
from torch_ellip.kernels import program
from torch_ellip.linalg import factor, products
from torch_ellip.linalg.fusion import calls
from torch_ellip.manifolds import affine

pytestmark = pytest.mark.host

PLAIN, SHAPES = te.manifolds.PositiveDefinite(), te.manifolds.UnitDeterminant()


def fisher(w):
    return te.manifolds.EllipticalWishartManifold(30 + w, STUDENT)


def draw(x, w, family):
    torch.manual_seed(1)
    return te.EllipticalWishart(30 + w, sym(x), family).rsample((2,))


# Of two points, a square matrix with no symmetry, and a positive number.
FORMULAS = {
    "cholesky": lambda x, y, u, w: factor.cholesky(sym(x)),
    "invert_lower": lambda x, y, u, w: factor.invert_lower(x),
    "unwhiten": lambda x, y, u, w: factor.unwhiten(factor.whitener(x)),
    "sandwich": lambda x, y, u, w: products.sandwich(u, y[0, :, :2]),
    "logm": lambda x, y, u, w: te.linalg.logm(x),
    "expm": lambda x, y, u, w: te.linalg.expm(sym(u)),
    "sqrtm": lambda x, y, u, w: te.linalg.sqrtm(x),
    "invsqrtm": lambda x, y, u, w: te.linalg.invsqrtm(x),
    "powm": lambda x, y, u, w: (
        te.linalg.powm(x, -1.3) + te.linalg.powm(y, 2) + te.linalg.powm(y, 3)
    ),
    "floored log": lambda x, y, u, w: te.nn.LogEig(0.5)(x),
    "ReEig": lambda x, y, u, w: te.nn.ReEig()(x),
    "inner": lambda x, y, u, w: PLAIN.inner(x, u, y) + fisher(w).inner(x, u),
    "egrad2rgrad": lambda x, y, u, w: PLAIN.egrad2rgrad(x, u) + fisher(w).egrad2rgrad(y, u),
    "retr": lambda x, y, u, w: SHAPES.retr(x, u / 9),
    "retr_transp": lambda x, y, u, w: sum(SHAPES.retr_transp(x, u / 50, y)),
    "expmap": lambda x, y, u, w: PLAIN.expmap(x, u / 50),
    "logmap": lambda x, y, u, w: PLAIN.logmap(x, y),
    "transp": lambda x, y, u, w: PLAIN.transp(x, y, u),
    "geodesic": lambda x, y, u, w: PLAIN.geodesic(0.3, x, y),
    "dist": lambda x, y, u, w: PLAIN.dist(x, y) + fisher(w).dist2(x, y) + PLAIN.dist(x, x),
    "projx": lambda x, y, u, w: PLAIN.projx(x + u / 1000),
    "Stiefel": lambda x, y, u, w: te.manifolds.Stiefel().proju(y[..., :2], u[..., :2]),
    "log_prob": lambda x, y, u, w: te.EllipticalWishart(30 + w, x, STUDENT).log_prob(y),
    "Gaussian draws": lambda x, y, u, w: draw(x, w, te.Gaussian()),
    "Student draws": lambda x, y, u, w: draw(x, w, STUDENT),
}


def inputs(batch, p, dtype):
    x, y = spd(2, *batch, p, dtype=dtype)
    return x, y, torch.randn_like(x), torch.rand(batch, dtype=dtype.to_real())


def with_gradients(formula, given):
    leaves = [x.detach().requires_grad_() for x in given]
    result = formula(*leaves)
    wide, generator = double(result).dtype, torch.Generator().manual_seed(0)
    probe = torch.randn(result.shape, dtype=wide, generator=generator).to(result.dtype)
    gradients = torch.autograd.grad(result, leaves, probe, materialize_grads=True)
    return formula(*given), result, *gradients


def assert_paths_agree(formula, given, tol, kernels=all_in_kernels):
    with kernels():
        found = with_gradients(formula, given)
    with all_in_torch():
        expected = with_gradients(formula, given)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, tol)


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
@pytest.mark.parametrize(("count", "p"), [(1, 2), (19, 3), (8, 4), (5, 9), (33, 16)])
@pytest.mark.parametrize("dtype", [F32, F64, C64, C128])
def test_values_and_gradients(formula, count, p, dtype):
    assert_paths_agree(formula, inputs((count,), p, dtype), 500 * torch.finfo(dtype).eps)


LAYOUTS = {
    "none": lambda x, k: x[0, 0, 0],
    "columns": lambda x, k: x.mT,
    "conjugate": lambda x, k: x.mH if k else x.conj(),
    "every other": lambda x, k: x[:, ::2],
    "a corner": lambda x, k: x[..., 1:, 1:],
    "permuted": lambda x, k: x.permute(2, 0, 1, 3, 4),
    "one shared": lambda x, k: x if k else x[0, 0, 0],
    "expanded": lambda x, k: x[:1, :1, :1].expand_as(x),
    "outer": lambda x, k: x[0, :, :1] if k else x[0, :1],
    "three axes": lambda x, k: x[:, :1] if k else x[:1, :, :1],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("name", ["transp", "inner", "logm"])
def test_any_layout(name, layout, dtype, two_threads):
    x, y, u, w = inputs((2, 19, 3), 5, dtype)
    given = layout(x, 0), layout(y, 1), layout(u, 2), w[0, 0, 0]
    before = [x.clone() for x in given]
    assert_paths_agree(FORMULAS[name], given, 1e-12)
    assert all(map(torch.equal, given, before))


@pytest.mark.parametrize("method", ["cg", "adam"])
def test_descents(method, dtype):
    S, X = matrices(9, 20, 3, dtype=dtype), vectors(9, 40, 3, dtype=dtype)

    def fits():
        options = {"method": method, "max_iter": 4, "on_failure": "mask", "keep_history": True}
        return te.fit_wishart(S, 10, STUDENT, **options), te.fit_elliptical(X, STUDENT, **options)

    with all_in_kernels():
        found = fits()
    with all_in_torch():
        for ours, theirs in zip(found, fits()):
            assert_close(ours.history, theirs.history, 1e-9)


def test_the_frechet_mean(dtype):
    given = spd(3, 11, 4, dtype=dtype, condition=100), torch.rand(3, 11, dtype=F64)
    assert_paths_agree(lambda x, w: PLAIN.frechet_mean(x, w, tol=1e-12), given, 1e-10)


@pytest.mark.parametrize("path", [all_in_torch, torch.enable_grad], ids=["torch", "kernels"])
@pytest.mark.parametrize("name", ["logmap", "transp", "geodesic", "dist"])
def test_only_the_pairs_that_need_the_slow_path_take_it(name, path, single, monkeypatch):
    x, y, u, w = inputs((40,), 6, single)
    x[7], y[7], x[20], y[20] = spd(4, 6, dtype=single, condition=3e4)
    units = torch.logspace(0, -9, 6)
    y[31] *= units * units[:, None]
    seen, relative = set(), affine._relative

    def watched(inverse, y, as_root):
        if torch.is_tensor(y) and y.dtype.to_real() == F64:
            seen.add((len(y), as_root))
        return relative(inverse, y, as_root)

    with all_in_torch():
        expected = with_gradients(FORMULAS[name], [double(z) for z in (x, y, u, w)])
    monkeypatch.setattr(affine, "_relative", watched)
    with path():
        found = with_gradients(FORMULAS[name], (x, y, u, w))
    assert {count for count, as_root in seen if as_root} == {1}
    assert max(count for count, _ in seen) <= 3
    for k in (0, 7, 20, 31):
        for ours, theirs in zip(found, expected):
            assert_close(ours[k], theirs[k], 2e-5)


def test_an_error_in_a_declined_pair_has_its_index_in_the_whole(single):
    x, y = spd(2, 3, 9, 4, dtype=single)
    y[0, 2], y[2, 5] = spd(4, dtype=single, condition=1e6), -y[2, 5]
    with pytest.raises(te.InputError, match=r"y\[2, 5\] is not positive"):
        PLAIN.logmap(x, y)
    with pytest.raises(te.InputError, match=rf"x\[2, 5\] is not positive definite in {single}"):
        PLAIN.dist(y, x[0])


@pytest.mark.parametrize(
    "name", ["cholesky", "unwhiten", "inner", "retr", "log_prob", "expm", "expmap"]
)
def test_second_derivatives_are_those_of_the_torch_code(name, dtype):
    def formula(x, y, u, w):
        return FORMULAS[name](sym(x), sym(y), u, w)

    leaves = [x.requires_grad_() for x in inputs((3,), 3, dtype)]
    assert torch.autograd.gradgradcheck(formula, leaves, fast_mode=True)


def test_an_input_passed_twice_has_its_gradient_once():
    x = spd(4, 3).requires_grad_()
    for create_graph in (False, True):
        (found,) = torch.autograd.grad(PLAIN.inner(x, x).sum(), x, create_graph=create_graph)
        assert found.abs().max() < 1e-12


def test_batched_cotangents_hooks_and_checkpoints(dtype):
    x, y = spd(2, 5, 3, dtype=dtype)

    def distance(x):
        return PLAIN.dist(x.mT, y)

    def gradient(function):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(function(leaf).sum(), leaf)[0]

    expected, leaf = gradient(distance), x.clone().requires_grad_()
    assert_close(gradient(lambda x: checkpoint(distance, x, use_reentrant=False)), expected, 1e-14)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_close(gradient(distance), expected, 1e-12)
    ones = torch.ones(2, 5, dtype=F64)
    (both,) = torch.autograd.grad(distance(leaf), leaf, ones, is_grads_batched=True)
    assert_close(both[1], expected, 1e-12)


@pytest.mark.filterwarnings("ignore")
def test_whatever_records_operations_sees_them_all():
    x, other = spd(2, 20, 4)
    recorded = make_fx(lambda x: factor.unwhiten(x))(x)
    assert_close(recorded(other), factor.unwhiten(other), 1e-13)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(factor.cholesky(forward_ad.make_dual(x, other))).tangent
    assert_close(found, torch.func.jvp(torch.linalg.cholesky, (x,), (other,))[1], 1e-12)


@pytest.mark.filterwarnings("ignore")
def test_geometry_under_the_compiler():
    torch.compiler.reset()
    x, y = spd(2, 9, 3, dtype=F32)
    graded = y.index_copy(0, torch.tensor([4]), spd(1, 3, dtype=F32, condition=1e6))

    def formula(x, y, graded):
        return PLAIN.dist(PLAIN.expmap(x, PLAIN.logmap(x, y) / 2), y), PLAIN.dist(x, graded)

    half, far = torch.compile(formula, backend="aot_eager")(x, y, graded)
    assert_close(half, PLAIN.dist(x, y) / 2, 1e-5)
    assert_close(far, PLAIN.dist(x.double(), graded.double()), 1e-5)


def test_python_threads_and_any_size_of_team(two_threads):
    sets = [spd(200, 9) for _ in range(4)] * 10
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(te.linalg.logm, sets))
    for count in (1, 3):
        torch.set_num_threads(count)
        assert all(torch.equal(ours, te.linalg.logm(x)) for ours, x in zip(found, sets))


def test_a_long_launch_returns_to_python_often(monkeypatch, two_threads):
    x, y = spd(2, 500, 6)
    expected, runs = PLAIN.dist(x[0], y), []
    monkeypatch.setattr(program, "_CALL", 10)
    monkeypatch.setattr(
        "torch_ellip.linalg.threads._run_on_team", lambda *a: runs.append(a[0](a[1]))
    )
    with all_in_kernels():
        assert torch.equal(PLAIN.dist(x[0], y), expected)
    assert len(runs) > 3


def test_plans_are_not_kept_without_bound(monkeypatch):
    monkeypatch.setattr(calls, "_KEPT_PLANS", 4)
    function, x = calls._Function(factor.cholesky.__wrapped__, (2,), None, {}), spd(20, 2)
    assert all(function((x[:k],)).shape == (k, 2, 2) for k in range(20))
    assert len(function.plans) <= 4


@pytest.mark.parametrize(
    "name", ["inner", "egrad2rgrad", "retr", "expmap", "logmap", "transp", "dist"]
)
@pytest.mark.parametrize("shape", [(9, 3, 3), (9, 5, 5), (9, 4, 3), (9, 3, 4), (7, 4, 4)])
def test_shapes_that_do_not_match_never_reach_a_kernel(name, shape):
    x, _, _, w = inputs((9,), 4, F64)
    other = spd(shape[0], 5)[:, : shape[1], : shape[2]]
    for given in ((x, other, other, w), (other, x, x, w)):
        with pytest.raises((RuntimeError, te.InputError)):
            FORMULAS[name](*given)
    with pytest.raises((RuntimeError, te.InputError)):
        FORMULAS[name](x, x[..., :1], x[..., :1], w)
