"""The kernels against the torch code, which is the definition."""

import contextlib
import functools
import sys

import numpy as np
import pytest
import torch
from support import (
    C64,
    C128,
    F32,
    F64,
    STUDENT,
    assert_close,
    between_guard_pages,
    matrices,
    spd,
    sym,
    vectors,
)

import torch_ellip as te
from torch_ellip.fitting import compiled, compiled_gradients
from torch_ellip.kernels import launch, plan

pytestmark = pytest.mark.host

DENSITIES = [
    te.Gaussian(),
    STUDENT,
    te.StudentT(),
    te.Kotz(1, 0.7, 0.5),
    te.Weibull(0.9, 1),
    te.GeneralizedGaussian(1.5, 0.1),
]
OPTIONS = {
    "plain": lambda x: {},
    "weights": lambda x: {
        "sample_weight": (torch.arange(x.shape[1]) % 4) * torch.rand(x.shape[:2])
    },
    "shrinkage": lambda x: {"shrinkage": torch.linspace(0, 0.3, len(x))},
    "auto": lambda x: {"shrinkage": "auto"},
}


@contextlib.contextmanager
def only_kernels():
    """Fail if any problem is declined: the comparison would then be of torch with itself."""
    solve = compiled.solve

    def checked(*arguments):
        solution, declined = solve(*arguments)
        assert declined is not None and not len(declined)
        return solution, declined

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "solve", checked)
        yield


@contextlib.contextmanager
def only_torch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "applies", lambda batch: False)
        yield


def outputs(fit):
    names = [
        "center",
        "scatter",
        "location",
        "weights",
        "n",
        "count",
        "scale_variance",
        "shrinkage",
        "textures",
    ]
    found = [x for name in names if (x := getattr(fit, name, None)) is not None]
    # Near the Gaussian limit only 1/ν is well determined.
    return found + [1 + 1 / x for x in fit.family.parameters().values() if torch.is_tensor(x)]


def assert_paths_agree(call, tol=2e-6):
    with only_kernels():
        found = call()
    with only_torch():
        expected = call()
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, tol)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(
    ("n", "family"), [(10, f) for f in DENSITIES] + [(None, f) for f in DENSITIES[:3]], ids=str
)
def test_matrices(n, family, options, dtype):
    S = matrices(11, 50, 4, dtype=dtype)
    given = options(S)
    assert_paths_agree(lambda: outputs(te.fit_wishart(S, n, family, **given)), 1e-5)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("location", ["joint", "mean", 0.5])
@pytest.mark.parametrize("family", [*DENSITIES, te.Tyler(), te.Huber()], ids=str)
def test_vectors(family, location, options, dtype):
    X = vectors(3, 90, 5, dtype=dtype) + 0.5
    given = options(X)
    assert_paths_agree(lambda: outputs(te.fit_elliptical(X, family, location, **given)), 1e-5)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("regularization", ["auto", 0.5])
def test_compound(regularization, options, dtype):
    X = vectors(9, 60, 5, dtype=dtype)
    given = options(X)
    assert_paths_agree(lambda: outputs(te.fit_compound_gaussian(X, regularization, **given)))


FITS = {
    "wishart": (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, **o)),
    "gaussian": (matrices, lambda S, **o: te.fit_wishart(S, 10, **o)),
    "tyler": (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), 0, **o)),
    "median": (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), **o)),
    "huber": (vectors, lambda X, **o: te.fit_elliptical(X, te.Huber(), "mean", **o)),
    "shrunk": (vectors, lambda X, **o: te.fit_elliptical(X, STUDENT, **{"shrinkage": 0.1} | o)),
    "compound": (vectors, te.fit_compound_gaussian),
}
# Whether the lanes hold problems, whether threads share one, and whether its samples are kept.
PLANS = {
    "across": ((13, 70), (8, False, True)),
    "alone": ((1, 70), (1, False, True)),
    "shared": ((1, 150), (1, True, True)),
    "streamed": ((2, 150), (1, True, False)),
}


def with_gradients(fit, data, weights, *others):
    leaves = data.clone().requires_grad_(), weights.clone().requires_grad_()
    found = outputs(fit(leaves[0], sample_weight=leaves[1]))
    generator = torch.Generator().manual_seed(0)
    probes = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in found]
    loss = sum((x * probe).real.sum() for x, probe in zip(found, probes))
    return *found, *torch.autograd.grad(loss, leaves + others)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(("make", "fit"), FITS.values(), ids=FITS)
@pytest.mark.parametrize(("kind", "p"), [(F64, 3), (F64, 17), (C128, 8), (F32, 9), (C64, 3)])
def test_every_plan_forward_and_backward(make, fit, name, kind, p, monkeypatch):
    shape, expected = PLANS[name]
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(plan, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(plan, "_WORTH_SHARING", 0 if expected[1] else np.inf)
    monkeypatch.setattr(plan, "_CROWDING", (0, 0) if name == "across" else (np.inf, np.inf))
    if name == "streamed":
        monkeypatch.setattr(plan, "_room", lambda *_: 0)
        monkeypatch.setattr(plan, "_CALL", 5000)
    data, weights = make(*shape, p, dtype=kind), torch.rand(shape, dtype=F64) + 0.1
    if make is matrices:
        # A little asymmetry, of which both paths take the mean.
        data = data * (1 + 1e-6 * torch.rand(data.shape))
    tol = 2e-6 if kind in (F64, C128) else 2e-3
    assert_paths_agree(lambda: with_gradients(fit, data, weights), tol)
    jobs = [x.job for shape, x in launch._plans.items() if shape.rows]
    assert {(job.together, bool(job.shared), bool(job.resident)) for job in jobs} == {expected}


@pytest.mark.parametrize("p", [1, 2, 4, 7, 8, 16, 33, 64])
@pytest.mark.parametrize("count", [1, 7, 8, 9, 33])
def test_sizes_around_the_lanes_and_tiles(p, count, dtype):
    S, X = matrices(3, count, p, n=70, dtype=dtype), vectors(3, count + 3 * p + 8, p, dtype=dtype)
    assert_paths_agree(lambda: outputs(te.fit_wishart(S, 70, STUDENT)))
    assert_paths_agree(lambda: outputs(te.fit_elliptical(X, STUDENT)))


def test_a_parameter_and_a_location_for_each_problem_get_their_gradients(dtype):
    X, nu, centre = vectors(9, 40, 3, dtype=dtype), torch.rand(9, dtype=F64) + 3, spd(9, 3)[:, 0]

    def call():
        leaves = nu.clone().requires_grad_(), centre.to(dtype).clone().requires_grad_()
        fit = te.fit_elliptical(X, te.StudentT(leaves[0]), leaves[1])
        loss = fit.scatter.abs().sum() + fit.weights.square().mean() + fit.location.abs().sum()
        return torch.autograd.grad(loss, leaves)

    assert_paths_agree(call)


@pytest.mark.parametrize("amount", [0, 0.2, 0.999])
@pytest.mark.parametrize(("make", "fit"), FITS.values(), ids=FITS)
@pytest.mark.parametrize("sets", [1, 9])
def test_gradients_with_shrinkage(make, fit, amount, sets, dtype):
    data, weights = make(sets, 40, 5, dtype=dtype), torch.rand(sets, 40, dtype=F64) + 0.1

    def call():
        leaf = torch.full((sets,) * (sets > 1), amount, dtype=F64, requires_grad=True)
        return with_gradients(functools.partial(fit, shrinkage=leaf), data, weights, leaf)

    assert_paths_agree(call)


@contextlib.contextmanager
def no_torch_backward():
    """Fail if the torch code takes the gradient of a problem that a kernel solved."""
    applies = compiled_gradients.applies
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled_gradients, "applies", lambda batch: applies(batch) or pytest.fail())
        yield


@pytest.mark.parametrize("amount", [0, 0.3, 0.999])
@pytest.mark.parametrize("nu", [2.0, 30.0, 1e9])
@pytest.mark.parametrize("location", ["joint", "mean", 0, "matrices"])
def test_gradients_with_an_estimated_nu(nu, location, amount, dtype):
    """With the lightest tails, some estimates rest on their bound."""
    make = matrices if location == "matrices" else vectors
    data, weights = make(10, 80, 3, dtype=dtype, nu=nu), torch.rand(10, 80, dtype=F64) + 0.1

    def call():
        n = torch.full((10,), 10.0, dtype=F64, requires_grad=True)
        rho = torch.full((10,), amount, dtype=F64, requires_grad=True)
        options = {"family": te.StudentT(), "shrinkage": rho if amount else 0, "tol": 1e-10}
        others = (rho,) if amount else ()
        if location == "matrices":
            fit = functools.partial(te.fit_wishart, n=n, **options)
            return with_gradients(fit, data, weights, n, *others)
        fit = functools.partial(te.fit_elliptical, location=location, **options)
        return with_gradients(fit, data, weights, *others)

    with no_torch_backward():
        assert_paths_agree(call, 1e-5)


@pytest.mark.parametrize("amount", [0, 0.3])
@pytest.mark.parametrize("shape", [(1, 70, 9), (10, 60, 3)])
@pytest.mark.parametrize("kind", ["Gaussian", "known", "estimated"])
def test_gradients_with_an_estimated_n(kind, shape, amount, dtype):
    data, weights = matrices(*shape, n=14, dtype=dtype), torch.rand(shape[:2], dtype=F64) + 0.1

    def call():
        nu = torch.tensor(4.0, dtype=F64, requires_grad=True)
        rho = torch.tensor(float(amount), dtype=F64, requires_grad=True)
        family = {"Gaussian": te.Gaussian(), "known": te.StudentT(nu), "estimated": te.StudentT()}
        options = {"family": family[kind], "shrinkage": rho if amount else 0, "tol": 1e-10}
        others = (nu,) * (kind == "known") + (rho,) * (amount > 0)
        fit = functools.partial(te.fit_wishart, n=None, **options)
        return with_gradients(fit, data, weights, *others)

    with no_torch_backward():
        assert_paths_agree(call, 1e-5)


def test_a_hidden_matrix_has_no_gradient_through_an_estimated_n(dtype):
    S, weights = matrices(2, 30, 4, dtype=dtype), torch.arange(30) % 3
    S[:, 0], S[:, 3] = torch.nan, 0

    def call():
        leaf = S.clone().requires_grad_()
        fit = te.fit_wishart(leaf, None, te.StudentT(), sample_weight=weights, tol=1e-10)
        return torch.autograd.grad(fit.n.sum() + fit.center.abs().sum(), leaf)

    assert_paths_agree(call, 1e-5)


def test_the_gradient_in_a_shrinkage_of_one_is_finite(dtype):
    S, weights = matrices(2, 20, 3, dtype=dtype), torch.ones(2, 20, dtype=F64)
    one = torch.ones((), dtype=F64, requires_grad=True)
    fit = functools.partial(FITS["wishart"][1], shrinkage=one)
    assert_paths_agree(lambda: with_gradients(fit, S, weights, one))


def test_the_texture_of_a_sample_of_weight_zero_has_its_gradient(dtype):
    X, weights = vectors(3, 41, 3, dtype=dtype).requires_grad_(), torch.arange(41) % 4

    def call():
        textures = te.fit_compound_gaussian(X, 0.5, sample_weight=weights).textures
        return torch.autograd.grad(textures[:, ::4].sum(), X)

    assert_paths_agree(call)


@pytest.mark.parametrize("size", [1e-200, 1e200])
@pytest.mark.parametrize(("make", "fit"), FITS.values(), ids=FITS)
def test_a_gradient_is_linear_in_the_loss_at_any_size(make, fit, size):
    data = make(30, 3).requires_grad_()
    loss = sum(x.sum() for x in outputs(fit(data)))
    plain, scaled = (torch.autograd.grad(loss * x, data, retain_graph=True)[0] for x in (1, size))
    assert_close(scaled / size, plain, 1e-9)


@pytest.mark.parametrize(("make", "fit"), FITS.values(), ids=FITS)
def test_the_callers_arrays_stay_theirs(make, fit):
    data, weights = make(30, 3), torch.ones(30, dtype=F64)
    fit(data, sample_weight=weights)
    fit(data, keep_history=True)
    assert data.untyped_storage().resizable() and weights.untyped_storage().resizable()
    buffer = data.numpy().copy()
    losses = [
        outputs(fit(x, sample_weight=weights.requires_grad_()))[0].sum() for x in (buffer, data)
    ]
    buffer[:] = np.nan
    assert_close(*(torch.autograd.grad(loss, weights)[0] for loss in losses), 1e-12)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_beta_prime(options, dtype):
    S, X, family = (
        matrices(9, 40, 4, dtype=dtype),
        vectors(9, 60, 4, dtype=dtype),
        te.BetaPrime(1.5, 3),
    )
    given = options(S), options(X)
    assert_paths_agree(lambda: outputs(te.fit_wishart(S, 10, family, **given[0])))
    assert_paths_agree(lambda: outputs(te.fit_elliptical(X, family, "mean", **given[1])))


def test_a_start_is_used():
    X = vectors(5, 40, 3)
    with only_kernels():
        first = te.fit_elliptical(X, STUDENT, tol=1e-12)
        assert (te.fit_elliptical(X, STUDENT, init=first).iterations == 1).all()


LAYOUTS = {
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "fortran": np.asfortranarray,
    "gaps": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "conjugated": lambda x: torch.from_numpy(x.conj()).conj(),
    "two batch axes": lambda x: np.asfortranarray(x.reshape(3, 4, *x.shape[1:])),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("make", "fit"), list(FITS.values())[::3], ids=list(FITS)[::3])
@pytest.mark.parametrize("kind", [F32, C128])
def test_any_layout(layout, make, fit, kind, monkeypatch):
    monkeypatch.setattr(compiled, "_CONVERTED", 2000)
    data, weights = make(12, 40, 9, dtype=kind).numpy(), np.arange(40) % 5
    with only_kernels():
        found, expected = (outputs(fit(x, sample_weight=weights)) for x in (layout(data), data))
    for ours, theirs in zip(found, expected):
        assert_close(ours.reshape(theirs.shape), theirs, 1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="calls mprotect")
@pytest.mark.parametrize("shape", [(1, 41, 3), (11, 41, 3), (1, 41, 12), (9, 150, 50)])
@pytest.mark.parametrize("kind", [F32, C128])
def test_nothing_is_read_outside_the_data(shape, kind, monkeypatch):
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(plan, "_room", lambda *_: 0)
    for S in between_guard_pages(matrices(*shape, dtype=kind).numpy()):
        fit = te.fit_wishart(S, 10, STUDENT)
        assert_close(te.fit_wishart(S, 10, STUDENT, keep_history=True).center, fit.center, 1e-4)
    for X in between_guard_pages(vectors(*shape, dtype=kind).numpy()):
        assert te.fit_elliptical(X, te.Tyler(), 0).converged.all()


@pytest.mark.parametrize(("make", "fit"), list(FITS.values())[:-1], ids=list(FITS)[:-1])
@pytest.mark.parametrize("spoil", [torch.nan, torch.inf, 0, 1e300])
def test_a_lane_does_not_touch_its_neighbours(make, fit, spoil, dtype):
    data = make(32, 30, 3, dtype=dtype)
    expected, sound = outputs(fit(data)), torch.arange(32) % 5 > 0
    data[~sound] *= spoil
    for ours, theirs in zip(outputs(fit(data, on_failure="mask")), expected):
        assert torch.equal(ours[sound], theirs[sound])


def test_a_subclass_keeps_its_own_weights():
    class Doubled(te.StudentT):
        def weight(self, q, d):
            return (2 * self.nu + d) / (2 * self.nu + q)

    X = vectors(40, 3)
    found, expected = te.fit_elliptical(X, Doubled(2)), te.fit_elliptical(X, te.StudentT(4))
    assert_close(found.scatter, expected.scatter, 1e-7)


def test_declined_problems_join_the_others_with_their_gradients():
    """The second is too ill-conditioned for a kernel to reach the tolerance."""
    S = matrices(3, 20, 3)
    S[1] = matrices(20, 3, center=spd(3, condition=1e11))
    S.requires_grad_()

    def gradient(data):
        return torch.autograd.grad(te.fit_wishart(sym(data), 10, STUDENT).center.sum(), S)[0]

    assert_close(gradient(S), sum(gradient(S[i]) for i in range(3)), 1e-7)
    with pytest.raises(AssertionError), only_kernels():
        gradient(S)
