import pytest
import torch
from support import F64, STUDENT, assert_close, assert_same_scatter, gradcheck, spd, vectors

import torch_ellip as te

OMIT = {"nan_policy": "omit"}
FAMILIES = te.Gaussian(), STUDENT, te.StudentT(), te.Huber(), te.Tyler()


def with_gaps(X, share=0.15):
    return X.masked_fill(torch.rand(X.shape) < share, torch.nan)


@pytest.mark.parametrize("family", [te.Gaussian(), STUDENT], ids=repr)
def test_the_fit_maximizes_the_likelihood_of_what_is_seen(family, dtype):
    X = with_gaps(vectors(50, 4, dtype=dtype), 0.25)
    fit = te.fit_elliptical(X, family, **OMIT)
    location, scatter = fit.location.requires_grad_(), fit.scatter.requires_grad_()
    total = sum(
        te.Elliptical(location[own], scatter[own][:, own], family).log_prob(x[own])
        for x, own in zip(X, ~X.isnan())
        if own.any()
    )
    assert all(x.abs().max() < 1e-4 for x in torch.autograd.grad(total, (location, scatter)))


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_the_error_is_near_that_of_complete_data(family, dtype):
    truth = spd(10, dtype=dtype, condition=100)
    X = vectors(8, 120, 10, dtype=dtype, scatter=truth, nu=1e12)
    late = X.clone()
    late[:, :60, 0] = torch.nan
    fits = [te.fit_elliptical(x, family, **OMIT) for x in (X, with_gaps(X), late)]
    complete, *others = ((fit.scaled_scatter() - truth).norm() for fit in fits)
    assert max(others) < 1.35 * complete
    if not family.unknowns():
        assert_same_scatter(fits[0].scatter, te.fit_elliptical(X, family).scatter, 1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"shrinkage": "auto"}, {"shrinkage": "nonlinear"}, {"structure": te.structures.Factor(1)}],
    ids=str,
)
def test_units_empty_rows_and_gradients(options, dtype):
    X, units = (
        with_gaps(vectors(40, 4, dtype=dtype)),
        torch.tensor([1e-13, 1e-5, 1, 1e4], dtype=F64),
    )

    def fitted(X):
        return te.fit_elliptical(X, STUDENT, tol=1e-12, **OMIT, **options).scatter

    padded = torch.cat([X[:1] * torch.nan, X * units])
    assert_close(fitted(padded) / units / units[:, None], fitted(X), 1e-6)
    assert gradcheck(
        lambda x: fitted(x.masked_fill(X.isnan(), torch.nan)), X.nan_to_num(0), atol=1e-5
    )


def test_gaps_that_leave_no_maximum_are_shrunk():
    X = with_gaps(vectors(2, 16, 8), 0.4)
    X[1] = vectors(16, 8)
    fit = te.fit_elliptical(X, **OMIT)
    assert fit.shrinkage[0] > 0 == fit.shrinkage[1] and torch.linalg.cond(fit.scatter[0]) < 1e3


def test_what_is_still_refused():
    X = with_gaps(vectors(30, 3))
    with pytest.raises(te.InputError, match='nan_policy="omit"'):
        te.fit_elliptical(X)
    with pytest.raises(te.InputError, match="Column 1 of X is known in only 0"):
        te.fit_elliptical(X * torch.tensor([1, torch.nan, 1]), **OMIT)
    late = vectors(60, 12)
    late[2:, 0] = torch.nan
    with pytest.raises(te.InputError, match="Column 0 of X is known in only 2"):
        te.fit_elliptical(late, structure=te.structures.Factor(2), **OMIT)
    X[4, 1] = torch.inf
    with pytest.raises(te.InputError, match=r"X\[4\] holds NaN or infinity"):
        te.fit_elliptical(X, **OMIT)


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_data_without_gaps_gets_the_usual_fit(family):
    X = vectors(60, 4)
    found, expected = te.fit_elliptical(X, family, **OMIT), te.fit_elliptical(X, family)
    assert_close(*(te.detection.rx(2 * X, fit).p_value for fit in (found, expected)), 1e-12)
    X[7, 1] = torch.inf
    with pytest.raises(te.InputError, match=r"X\[7\] holds NaN or infinity") as error:
        te.fit_elliptical(X, family, **OMIT)
    assert "nan_policy" not in str(error.value)


@pytest.mark.parametrize("shrinkage", [0.0, 0.1, "auto", "nonlinear"])
def test_a_column_that_is_never_seen_is_named(shrinkage):
    X = vectors(2, 100, 5)
    X[1, :, 3] = torch.nan
    with pytest.raises(te.InputError, match=r"Column 3 of X\[1\] is known in only 0 of 100"):
        te.fit_elliptical(X, STUDENT, shrinkage=shrinkage, **OMIT)
    fit = te.fit_elliptical(X, STUDENT, shrinkage=shrinkage, on_failure="mask", **OMIT)
    assert fit.converged.tolist() == [True, False]


def test_a_column_that_is_seldom_seen_is_named_if_the_fit_fails():
    X = vectors(252, 10)
    X[:249, 0] = torch.nan
    with pytest.raises(te.InputError, match="Column 0 of X is known in only 3 of 252"):
        te.fit_elliptical(X, STUDENT, max_iter=50, **OMIT)
