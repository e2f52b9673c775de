import numpy as np
import pandas
import pytest
import torch
from entries import CENTRES, DECISIONS, SCATTERS, SIGNALS
from support import STUDENT, array, assert_same_scatter, matrices, vectors

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")
# Layers and matrix functions take what a network gives them.
UNCHECKED = ("WishartPool", "ReEig", "sqrtm")
CHECKED = {name: entry for name, entry in (CENTRES | DECISIONS).items() if name not in UNCHECKED}


@pytest.mark.parametrize("entry", (CENTRES | DECISIONS).values(), ids=CENTRES | DECISIONS)
def test_matrices_stacked_on_the_last_axis(entry):
    with pytest.raises(te.InputError, match=r"stacked on the last axis.*moveaxis"):
        entry(matrices(20, 3).movedim(0, -1))


@pytest.mark.parametrize("entry", SCATTERS.values(), ids=SCATTERS)
def test_swapped_samples_and_channels(entry):
    with pytest.raises(te.InputError, match=r"too few samples: 3 usable for 50.*transpose"):
        entry(vectors(50, 3).T)
    with pytest.raises(te.InputError, match=r"GiB.*p = 200,000"):
        entry(vectors(200_000, 3).T)


@pytest.mark.parametrize("entry", SIGNALS.values(), ids=SIGNALS)
def test_signals_whose_covariances_cannot_fit_in_memory(entry):
    with pytest.raises(te.InputError, match=r"GiB.*200,000"):
        entry(torch.randn(2, 200_000, 3))


@pytest.mark.parametrize("location", [0, "joint"])
def test_too_many_samples_in_a_subspace_for_tyler(location, dtype):
    X = vectors(2, 40, 3, dtype=dtype)
    X[1, :34, 2] = X[1, :34, 0]
    with pytest.raises(te.InputError, match=r"X\[1\] degenerates.*subspace.*shrinkage"):
        te.fit_elliptical(X, te.Tyler(), location)
    assert te.fit_elliptical(X, te.Tyler(), location, shrinkage=0.1).converged.all()


def test_too_few_samples_for_tyler():
    with pytest.raises(te.InputError, match="too few samples: 4 usable for 4"):
        te.fit_elliptical(vectors(4, 4), te.Tyler(), 0)


@pytest.mark.parametrize("entry", CHECKED.values(), ids=CHECKED)
@pytest.mark.parametrize(("p", "strength"), [(3, 0.9), (9, 0.3), (30, 0.04)])
def test_an_indefinite_matrix_with_plausible_entries(entry, p, strength, dtype):
    """Its diagonal, its 2×2 minors and its quadratic form are all positive."""
    S = matrices(30, p, n=40, center=torch.eye(p, dtype=dtype), dtype=dtype)
    S[5] = 40 * ((1 + strength) * torch.eye(p) - strength)
    with pytest.raises(te.InputError, match=r"\[5\] .*not (a Hermitian )?positive"):
        entry(S)


@pytest.mark.host
def test_pairwise_covariances_of_data_with_gaps():
    table = array(vectors(12, 30, 9))
    table[7][np.random.default_rng(0).random((30, 9)) < 0.5] = np.nan
    S = np.stack([pandas.DataFrame(rows).cov() for rows in table])
    assert np.linalg.eigvalsh(S[7])[0] < 0
    with pytest.raises(te.InputError, match=r"S\[7\] is not positive"):
        te.fit_wishart(S, 30, STUDENT)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.float32])
def test_tyler_on_the_edge_of_existence_is_flagged_in_any_precision(dtype):
    """Exactly n·k/p samples lie in a subspace, so the residual falls to 0 with no estimate."""
    X = vectors(2, 20, 9, 3, dtype=dtype)
    X[0, :, :6, 2], X[1, :, :5, 2] = 0, 0
    fit = te.fit_elliptical(X, te.Tyler(), 0, on_failure="mask")
    assert not fit.converged[0].any() and fit.converged[1].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"n": torch.tensor([5.0, 6.0, 7.0])}, "do not broadcast"),
        ({"family": te.StudentT}, "must be an instance"),
        ({"family": te.Huber()}, "no likelihood"),
        ({"family": te.Tyler(), "n": None}, "no likelihood"),
        ({"shrinkage": "nonlinear"}, "for vectors"),
        ({"sample_weight": [1, -1, 1, 1]}, r"sample_weight\[1\] is negative"),
        ({"sample_weight": [1, 1]}, "one weight per sample"),
        ({"sample_weight": [[1] * 4, [0] * 4]}, r"S\[1\] has no sample"),
        ({"shrinkage": 1.5}, r"\[0, 1\]"),
        ({"shrinkage": "lw"}, "auto"),
        ({"init": torch.eye(2)}, "init must be"),
        ({"method": "newton"}, "method must be"),
        ({"on_failure": "warn"}, "on_failure must be"),
        ({"tol": -1}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"S": [[1, 2], [3]]}, "rectangular"),
        ({"S": np.eye(3)}, r"S\[None\]"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(te.InputError, match=message):
        te.fit_wishart(**{"S": matrices(2, 4, 3), "n": 10, "family": STUDENT} | options)


@pytest.mark.parametrize("method", ["auto", "cg", "adam"])
def test_masking_flags_each_fault_and_returns_the_rest(method, dtype):
    S, weights = matrices(7, 9, 3, dtype=dtype), torch.ones(7, 9)
    S[0, 1, 0, 0], S[2, 0], weights[4] = torch.nan, -S[2, 0], 0
    S[1, 2, 0, 1] += 5
    S[3, :, 0], S[3, :, :, 0] = 0, 0
    fit = te.fit_wishart(S, 10, STUDENT, sample_weight=weights, method=method, on_failure="mask")
    names = ["NOT_FINITE", "NOT_HERMITIAN", "NOT_POSITIVE", "SINGULAR", "NO_WEIGHT"]
    assert [te.Status(code).name for code in fit.status.tolist()] == names + ["CONVERGED"] * 2
    assert fit.center[:5].isnan().all()
    assert_same_scatter(fit.center[5:], te.fit_wishart(S[5:], 10, STUDENT).center, 1e-5)


def test_a_result_beyond_the_dtype_is_refused():
    with pytest.raises(te.InputError, match="overflows"):
        te.fit_elliptical(vectors(20, 3, dtype=torch.float32) * 1e25, STUDENT)


@pytest.mark.parametrize("family", [te.Gaussian(), STUDENT], ids=str)
def test_a_lost_problem_reports_no_figures(family):
    S = matrices(2, 9, 3)
    S[0, 1] = torch.nan
    fit = te.fit_wishart(S, 10, family, on_failure="mask")
    assert fit.residual.isnan().tolist() == fit.count.isnan().tolist() == [True, False]
