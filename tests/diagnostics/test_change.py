import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import GAUSSIAN, STUDENT, assert_close, matrices, real_data, spd, textured_matrices

import torch_ellip as te
from torch_ellip import diagnostics
from torch_ellip.diagnostics import change_test, omnibus_test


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


@pytest.mark.parametrize(
    ("count", "n", "family", "nu"),
    [(1, 10, te.Gaussian(), 1e12), (20, 10, STUDENT, 5.0), (40, None, te.StudentT(), 5.0)],
)
def test_change_test_has_its_size_and_power(count, n, family, nu, dtype):
    S = matrices(2, 1500, count, 3, dtype=dtype, nu=nu)
    assert 0.033 < (diagnostics.change_test(*S, n, family).p_value < 0.05).double().mean() < 0.07
    stretch = torch.tensor([1, 1, 4.0])
    changed = S[1, :50] * stretch * stretch[:, None]
    assert diagnostics.change_test(S[0, :50], changed, n, family).p_value.median() < 0.01


@pytest.mark.parametrize("n", [18, None])
@pytest.mark.parametrize("label", range(1, 6))
def test_the_default_change_test_holds_its_level_on_real_radar(label, n):
    with real_data("polsar_sanfrancisco.npz") as data:
        pixels = torch.as_tensor(data["T"][data["y"] == label])
    first, second = pixels[torch.randint(len(pixels), (2, 1000, 20))]
    assert (diagnostics.change_test(first, second, n).p_value < 0.01).double().mean() < 0.022


@pytest.mark.parametrize("law", ["Wishart", "Student", "K"])
@pytest.mark.parametrize(("count", "n", "given"), [(25, 1, 1), (9, 4, 4), (20, 10, None)])
def test_the_default_change_test_holds_its_level_on_any_texture(count, n, given, law, dtype):
    first, second = textured_matrices((2, 2000, count), 3, n, dtype, law)
    values = diagnostics.change_test(first, second, given).p_value
    assert (values < 0.01).double().mean() < 0.018 and (values < 0.1).double().mean() > 0.03
    stretch = torch.tensor([1, 1, 4.0])
    for changed in (100 * second[:50], second[:50] * stretch * stretch[:, None]):
        assert diagnostics.change_test(first[:50], changed, given).p_value.median() < 0.01
