import pytest
import torch
from support import (
    F64,
    STUDENT,
    CustomStudent,
    assert_close,
    double,
    gradcheck,
    matrices,
    spd,
    sym,
    vectors,
)

import torch_ellip as te
from torch_ellip.fitting import compiled_gradients

pytestmark = pytest.mark.usefixtures("both_paths")

TIGHT = {"tol": 1e-13}


def numbers(*values):
    return torch.tensor(values, dtype=F64)


def weights(*shape):
    return torch.rand(shape, dtype=F64) + 0.5


@pytest.mark.parametrize(
    "family",
    [
        lambda x: te.Gaussian(),
        te.StudentT,
        CustomStudent,
        lambda x: te.Kotz(x, x / 2, x / 5),
        lambda x: te.Weibull(x / 4, 1),
    ],
    ids=["Gaussian", "Student", "custom", "Kotz", "Weibull"],
)
def test_wishart(family, dtype):
    def fit(S, weight, n, shrinkage, x):
        found = te.fit_wishart(
            sym(S), n, family(x), sample_weight=weight, shrinkage=shrinkage, **TIGHT
        )
        return found.center, found.weights

    assert gradcheck(fit, matrices(2, 8, 3, dtype=dtype), weights(2, 8), *numbers(10, 0.1, 3))


@pytest.mark.parametrize("location", ["joint", "mean", "known"])
@pytest.mark.parametrize(
    "family",
    [
        lambda x: te.Gaussian(),
        te.StudentT,
        lambda x: te.Tyler(),
        lambda x: te.Huber(0.7),
        lambda x: te.Maronna(lambda t: (x + t).rsqrt(), lambda t: 7 / (x + t)),
    ],
    ids=["Gaussian", "Student", "Tyler", "Huber", "Maronna"],
)
def test_elliptical(family, location, dtype):
    def fit(X, known, weight, shrinkage, x):
        where = known if location == "known" else location
        found = te.fit_elliptical(
            X, family(x), where, sample_weight=weight, shrinkage=shrinkage, **TIGHT
        )
        return found.location, found.scaled_scatter(), found.weights

    X = vectors(2, 15, 3, dtype=dtype)
    assert gradcheck(fit, X, X.mean(1) / 2, weights(2, 15), *numbers(0.1, 3))


def test_tyler_where_the_location_is_a_sample():
    X = vectors(15, 2)
    X[0] = te.fit_elliptical(X[1:], te.Tyler()).location + 1e-3
    assert te.fit_elliptical(X, te.Tyler()).weights[0] == 0

    def fit(X):
        found = te.fit_elliptical(X, te.Tyler(), **TIGHT)
        return found.location, found.scatter

    assert gradcheck(fit, X)


@pytest.mark.parametrize("given", [False, True])
def test_compound(given, dtype):
    def fit(X, weight, floor):
        found = te.fit_compound_gaussian(
            X, floor if given else "auto", sample_weight=weight, **TIGHT
        )
        return found.location, found.scatter, found.textures

    assert gradcheck(fit, vectors(2, 20, 3, dtype=dtype), weights(2, 20), *numbers(0.5))


def test_estimated_parameters_and_chosen_shrinkage(dtype):
    def wishart(S):
        found = te.fit_wishart(sym(S), None, te.StudentT(), **TIGHT)
        return found.center, found.n, found.family.nu

    def shrunk(X):
        return te.fit_elliptical(X, STUDENT, shrinkage="auto", **TIGHT).scatter

    assert gradcheck(wishart, matrices(30, 2, dtype=dtype), atol=1e-5)
    assert gradcheck(shrunk, vectors(30, 3, dtype=dtype))


def gradient(fit, data):
    leaf = data.clone().requires_grad_()
    return torch.autograd.grad(fit(leaf).abs().nansum(), leaf)[0]


@pytest.mark.parametrize("method", ["auto", "cg", "adam"])
def test_default_settings_give_the_gradient_in_any_units(method, single):
    S = matrices(50, 4, n=100, dtype=single)
    exact = gradient(lambda S: te.fit_wishart(S, 100, STUDENT, **TIGHT).center, double(S))
    found = gradient(lambda S: te.fit_wishart(S, 100, STUDENT, method=method).center, S * 1e-20)
    assert_close(found, exact, 1e-3)


@pytest.mark.parametrize(
    ("fit", "make"),
    [
        (lambda S: te.fit_wishart(S, 10, STUDENT, on_failure="mask").center, matrices),
        (lambda X: te.fit_elliptical(X, te.Tyler(), on_failure="mask").scatter, vectors),
        (lambda X: te.fit_compound_gaussian(X, on_failure="mask").scatter, vectors),
    ],
    ids=["wishart", "elliptical", "compound"],
)
def test_a_masked_problem_has_zero_gradient_and_spoils_no_other(fit, make, dtype):
    data = make(3, 20, 3, dtype=dtype)
    data[0, 4], data[1] = torch.nan, 0
    found = gradient(fit, data)
    assert not found[:2].any() and not gradient(fit, data[:2]).any()
    assert_close(found[2], gradient(fit, data[2]), 1e-9)


def test_memory_does_not_grow_with_the_iterations():
    def saved(tol):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            fit = te.fit_elliptical(X, te.Tyler(), 0, tol=tol)
        return sum(sizes), fit.iterations

    X = vectors(12, 8).requires_grad_()
    (rough, few), (fine, many) = saved(1e-2), saved(1e-13)
    assert rough == fine and many > 2 * few


def test_second_derivatives_raise():
    S = matrices(9, 2).requires_grad_()
    (first,) = torch.autograd.grad(
        te.fit_wishart(S, 10, STUDENT).center.sum(), S, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivatives"):
        first.sum().backward()


@pytest.mark.parametrize("family", [te.Gaussian(), te.StudentT(0.5), te.Kotz(3, 2, 0.01)], ids=str)
def test_the_compiled_gradient_agrees_with_autograd_at_an_ill_conditioned_centre(
    family, dtype, monkeypatch
):
    S = matrices(2, 30, 4, dtype=dtype, center=spd(4, dtype=dtype, condition=1e6)).requires_grad_()
    weights = (torch.arange(30.0, dtype=torch.float64) % 3 + 0.1).requires_grad_()
    probe = torch.randn_like(S[:, 0])

    def gradients():
        fit = te.fit_wishart(S, 10, family, sample_weight=weights)
        loss = (fit.center * probe).real.sum() + fit.weights.square().mean() * 1e-3
        for_data, for_weights = torch.autograd.grad(loss, (S, weights))
        # The tolerance of a gradient, like that of a fit, holds in the whitened frame.
        factor = torch.linalg.cholesky(fit.center.detach()).unsqueeze(1)
        return factor.mH @ for_data @ factor, for_weights

    fast = gradients()
    monkeypatch.setattr(compiled_gradients, "applies", lambda *_: False)
    for found, expected in zip(fast, gradients()):
        assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_function_transforms_are_refused_by_name(transform):
    S = matrices(2, 9, 3)
    for fit in (
        lambda x: te.fit_wishart(x, 10).center,
        te.manifolds.PositiveDefinite().frechet_mean,
    ):
        with pytest.raises(te.InputError, match="leading dimensions"):
            transform(lambda x, fit=fit: fit(x).sum())(S)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused_by_name():
    S, forward = matrices(9, 3), torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(te.InputError, match="forward mode"):
        te.fit_wishart(forward.make_dual(S, S), 10)
