import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import STUDENT, assert_close, matrices, real_data, spd, vectors

import torch_ellip as te
from torch_ellip.diagnostics import change_test, omnibus_test

GAUSSIAN = 1e12


@pytest.mark.parametrize(("dates", "p", "n"), [(2, 2, 3), (40, 3, 4), (6, 4, 50)])
@pytest.mark.parametrize("form", ["Gaussian", "textured", "diagonal"])
def test_the_omnibus_test_holds_its_level(form, dates, p, n, dtype):
    nu, family = (1.0, te.Tyler()) if form == "textured" else (GAUSSIAN, te.Gaussian())
    center = torch.eye(p) if form == "diagonal" else None
    S = matrices(5000, dates, p, n=n, dtype=dtype, nu=nu, center=center)
    present = torch.rand(5000, dates) > 0.2 * (dates > 6)
    S = (S * center if form == "diagonal" else S).masked_fill(~present[..., None, None], torch.nan)
    found = omnibus_test(S, n, family, sample_weight=present).p_value
    for level, allowed in (0.2, 0.12), (0.02, 0.35):
        assert abs((found < level).double().mean() / level - 1) < allowed


def test_the_statistic_is_the_likelihood_ratio(dtype):
    S = matrices(5, 3, dtype=dtype)
    own, pooled = te.EllipticalWishart(10, S / 10), te.EllipticalWishart(10, S.mean(0) / 10)
    expected = 2 * (own.log_prob(S) - pooled.log_prob(S)).sum()
    assert_close(omnibus_test(S, 10).statistic, expected, 1e-9)


@pytest.mark.parametrize("family", [te.Gaussian(), te.Tyler()], ids=repr)
def test_the_change_is_the_first_date_after_it(family, dtype):
    centers, nu = spd(2, 3, dtype=dtype, condition=30), 2.0 if family.directional else GAUSSIAN
    S = torch.cat(
        [matrices(4, k, 3, n=50, dtype=dtype, nu=nu, center=x) for k, x in zip((7, 5), centers)], 1
    )
    weights = torch.ones(4, 12)
    weights[1, 7], weights[2, 1:], weights[3] = 0, 0, 0
    found = omnibus_test(S, 50, family, sample_weight=weights)
    assert found.change.tolist() == [7, 8, -1, -1]
    assert found.p_value[:2].max() < 1e-9 and (found.p_value[2:] == 1).all()


def test_bad_series():
    S = matrices(2, 4, 3)
    S[1, 2] = matrices(3, n=1) * torch.tensor([1, 1, 0]) * torch.tensor([[1], [1], [0]])
    with pytest.raises(te.InputError, match=r"S\[1, 2\] is singular"):
        omnibus_test(S, 10)
    assert omnibus_test(S, 10, on_failure="mask").p_value.isnan().tolist() == [False, True]


def test_forest_disturbance():
    data = real_data("sentinel1_forest.npz")
    powers = torch.tensor(data["intensity"])
    found = omnibus_test(powers.diag_embed(), 18, sample_weight=powers.isfinite().all(-1))
    assert roc_auc_score(data["disturbed"], found.statistic.cpu()) > 0.9


@pytest.mark.parametrize(
    ("n", "family"), [(10, None), (None, None), (10, STUDENT), (None, te.StudentT())], ids=repr
)
def test_change_test_takes_weights_and_a_mask(n, family, dtype):
    first, second = matrices(2, 3, 12, 3, dtype=dtype)
    expected = change_test(first[:, 2:], second[:, :9], n, family)
    first[:, :2] = second[:, 9:] = torch.nan
    weights = 3.0 * (torch.arange(12) >= 2), torch.arange(12) < 9
    for given in (weights, torch.cat(weights)):
        assert_close(
            torch.stack(change_test(first, second, n, family, sample_weight=given)),
            torch.stack(expected),
            1e-6,
        )
    first[1, 5] = torch.nan
    found = change_test(first, second, n, family, sample_weight=weights, on_failure="mask").p_value
    assert found.isnan().tolist() == [False, True, False]
    assert_close(found[::2], expected.p_value[::2], 1e-6)


def test_tyler_for_matrices_and_a_compound_fit_about_a_known_location(dtype):
    X = vectors(30, 3, dtype=dtype) + 2
    expected = te.fit_elliptical(X, te.Tyler(), 2)
    S = (X - 2)[:, :, None] * (X - 2).conj()[:, None]
    assert_close(te.fit_wishart(S, 1, te.Tyler()).center, expected.scatter, 1e-7)
    fit = te.fit_compound_gaussian(X, location=2)
    assert_close(fit.scatter, expected.scatter, 1e-7)
    assert_close(fit.textures, 1 / expected.weights, 1e-7)
    assert (fit.location == 2).all() and not fit.collapsed
