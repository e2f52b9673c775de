import numpy as np
import pytest
import torch
from support import (
    F64,
    STUDENT,
    CustomStudent,
    assert_close,
    assert_same_scatter,
    double,
    field,
    forms,
    real_data,
    spd,
    trace,
    unit_determinant,
    vectors,
)

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")

MARONNA = te.Maronna(lambda t: (1 + t).rsqrt(), lambda t: 7 / (2 + t))
FAMILIES = [
    te.Gaussian(),
    STUDENT,
    te.StudentT(1),
    te.Kotz(1, 0.7, 0.5),
    te.GeneralizedGaussian(3, 0.1),
    CustomStudent(3.0),
    te.Tyler(),
    te.Huber(),
    MARONNA,
]


@pytest.mark.parametrize("location", ["joint", "mean", "known"])
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_fits_solve_maronnas_equations(family, location, dtype):
    X, known = vectors(3, 60, 4, dtype=dtype) + 3, torch.full((4,), 3, dtype=dtype)
    fit = te.fit_elliptical(X, family, known if location == "known" else location)
    c, centred = field(dtype), X - fit.location[:, None]
    q, d = c * forms(X, fit.location, fit.scatter), torch.tensor(c * 4.0, dtype=F64)
    family = family.for_field(c, d)
    weights, pulls = family.weight(q, d), family.location_weight(q, d)
    assert_same_scatter((centred.mT * weights[:, None]) @ centred.conj() / 60, fit.scatter, 1e-7)
    assert_close(fit.weights, weights, 1e-7)
    pulls = (weights if pulls is None else pulls)[..., None]
    joint = (pulls * X).sum(1) / pulls.sum(1)
    expected = {"joint": joint, "mean": X.mean(1), "known": known.expand(3, 4)}[location]
    assert_close(fit.location, expected, 1e-8)


@pytest.mark.host
@pytest.mark.parametrize("table", ["hbk", "setosa"])
def test_matches_r(table):
    r = {key.split("__")[1]: x for key, x in real_data("reference_r.npz").items() if table in key}
    assert_close(te.fit_elliptical(r["X"], te.Tyler(), "mean").scatter, r["tyler_shape"], 1e-7)
    joint = te.fit_elliptical(r["X"], te.Tyler())
    assert_close(joint.location, r["hr_location"], 1e-7)
    assert_close(joint.scatter, r["hr_shape"], 1e-7)
    for nu in (1, 3, 5):
        for method, tol in (("auto", 1e-7), ("cg", 1e-6), ("adam", 1e-3)):
            fit = te.fit_elliptical(r["X"], te.StudentT(nu), method=method)
            assert_close(fit.location, r[f"t{nu}_location"], tol)
            assert_close(fit.scatter, r[f"t{nu}_scatter"], tol)


@pytest.mark.parametrize(("method", "tol"), [("cg", 1e-5), ("adam", 1e-3)])
@pytest.mark.parametrize("family", FAMILIES[:6], ids=repr)
def test_descent_agrees(family, method, tol, dtype):
    X = vectors(2, 40, 3, dtype=dtype) * 1e-13
    found, expected = (te.fit_elliptical(X, family, method=m) for m in (method, "auto"))
    assert_same_scatter(found.scatter, expected.scatter, tol)
    assert forms(found.location[:, None], expected.location, expected.scatter).max() < tol**2


@pytest.mark.parametrize("family", [STUDENT, te.Tyler(), te.Huber()], ids=repr)
def test_affine_equivariance(family, dtype):
    X, a, b = vectors(50, 4, dtype=dtype), torch.randn(4, 4, dtype=dtype), torch.randn(4)
    fit, moved = te.fit_elliptical(X, family), te.fit_elliptical(X @ a.T + b, family)
    assert_close(moved.location, a @ fit.location + b, 1e-7)
    assert_same_scatter(moved.scaled_scatter(), a @ fit.scaled_scatter() @ a.mH, 1e-7)


@pytest.mark.parametrize("family", [te.Tyler(), te.Huber()], ids=repr)
def test_gaussian_data_gets_its_covariance(family, dtype):
    scatter = 7 * spd(3, dtype=dtype)
    X = vectors(50_000, 3, dtype=dtype, nu=1e9, scatter=scatter)
    assert_same_scatter(te.fit_elliptical(X, family).scaled_scatter(), scatter, 0.03)


def test_tyler_ignores_each_samples_size(dtype):
    X = vectors(30, 4, dtype=dtype)
    sizes = torch.logspace(-30, 30, 30, dtype=F64)[:, None]
    fit = te.fit_elliptical(X * sizes, te.Tyler(), 0)
    assert_same_scatter(fit.scatter, te.fit_elliptical(X, te.Tyler(), 0).scatter, 1e-7)
    assert_close(torch.linalg.det(fit.scatter), 1, 1e-12)


@pytest.mark.parametrize("count", [5, 6, 11, 30])
def test_tylers_location_of_one_channel_is_a_median(count):
    X = vectors(300, count, 1)
    found, ordered = te.fit_elliptical(X, te.Tyler()).location, X.sort(1).values
    assert (found >= ordered[:, (count - 1) // 2] - 1e-7).all()
    assert (found <= ordered[:, count // 2] + 1e-7).all()


@pytest.mark.parametrize("p", [2, 3])
def test_tylers_joint_estimate_converges_where_it_lands_on_a_sample(p, dtype):
    X = vectors(500, 15, p, dtype=dtype, nu=1.0)
    X[:, 0] = te.fit_elliptical(X[:, 1:], te.Tyler()).location + 0.03 * X[:, 0]
    fit = te.fit_elliptical(X, te.Tyler())
    assert fit.converged.all() and (fit.weights == 0).any()


@pytest.mark.parametrize("family", [te.Gaussian(), STUDENT, te.Tyler(), te.Huber()], ids=repr)
@pytest.mark.parametrize("location", ["joint", 0])
def test_shrinkage_fits_fewer_samples_than_channels(family, location, dtype):
    X = vectors(8, 20, dtype=dtype)
    fit = te.fit_elliptical(X, family, location, shrinkage=0.2)
    centred, rho = X - fit.location, fit.shrinkage
    S = centred[:, :, None] * centred.conj()[:, None]
    S = (1 - rho) * S + rho * trace(S)[:, None, None] / 20 * torch.eye(20)
    d = torch.tensor(field(X) * 20.0, dtype=F64)
    weights = family.weight(field(X) * trace(torch.linalg.solve(fit.scatter, S)), d)
    assert_same_scatter((weights[:, None, None] * S).mean(0), fit.scatter, 1e-6)


def test_chosen_shrinkage_lowers_the_error_and_fades(dtype):
    scatter = unit_determinant(spd(10, dtype=dtype, condition=3))
    X = vectors(50, 15, 10, dtype=dtype, scatter=scatter)
    errors = [
        (te.fit_elliptical(X, te.Tyler(), 0, shrinkage=amount).scatter - scatter).norm()
        for amount in (0, "auto")
    ]
    assert errors[1] < errors[0] / 3
    assert te.fit_elliptical(vectors(20_000, 10), STUDENT, shrinkage="auto").shrinkage < 0.01


@pytest.mark.parametrize("family", [STUDENT, te.Tyler(), te.Huber()], ids=repr)
@pytest.mark.parametrize("location", ["joint", "mean"])
def test_weights_repeat_and_pad(family, location, dtype):
    X, counts = vectors(32, 3, dtype=dtype), torch.tensor([0, 3, 1, 2] * 8)
    expected = te.fit_elliptical(X.repeat_interleave(counts, 0), family, location)
    X[0] = torch.nan
    fit = te.fit_elliptical(X, family, location, sample_weight=counts)
    assert_same_scatter(fit.scaled_scatter(counts), expected.scaled_scatter(), 1e-7)
    assert_close(fit.location, expected.location, 1e-7)


@pytest.mark.parametrize("shape", [(3, 30_000, 24), (3000, 20, 3)])
@pytest.mark.parametrize("condition", [10, 1e6])
def test_large_single_precision_fits(shape, condition, single):
    X = vectors(*shape, dtype=single, scatter=spd(shape[-1], dtype=single, condition=condition))
    fit = te.fit_elliptical(X, te.Tyler(), 0)
    weights = shape[-1] / forms(double(X), double(fit.location), double(fit.scatter))
    balance = (double(X).mT * weights[:, None]) @ double(X).conj() / shape[1]
    assert fit.scatter.dtype == single
    assert_close(fit.scatter, balance, 1e-3 if condition == 10 else 3e-2)


def test_methods_with_no_likelihood_are_refused():
    with pytest.raises(te.InputError, match="no likelihood"):
        te.fit_elliptical(np.eye(5, 2), te.Tyler(), method="cg")
