"""Layers and estimators on recordings with artefacts, dead channels and mixed units."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from support import F32, F64, STUDENT, assert_close, matrices, spd

import torch_ellip as te
from torch_ellip import diagnostics, nn
from torch_ellip.sklearn import Covariances, WishartDiscriminantAnalysis, WishartMixture

pytestmark = pytest.mark.host
LABELS = np.arange(260) % 2


@pytest.fixture
def trials():
    signals = np.random.default_rng(0).standard_normal((260, 6, 100))
    signals[LABELS == 1, 1] *= 1.6
    return signals


def covariances(x):
    return x @ x.swapaxes(-1, -2) / x.shape[-1]


@pytest.mark.parametrize("kind", ["f4", "f8"])
@pytest.mark.parametrize("size", [10, 1e4])
def test_artefacts_beyond_the_centres_breakdown_leave_the_classifier_alone(trials, kind, size):
    trials[:12:2] += size * np.arange(1, 7)[:, None] * trials[-6:, :1]
    C = covariances(trials).astype(kind)
    assert WishartDiscriminantAnalysis().fit(C[:40], LABELS[:40]).score(C[40:], LABELS[40:]) > 0.97


@pytest.mark.parametrize("family", [None, te.Kotz(1, 1, 1), te.Weibull(0.7, 1)], ids=str)
def test_mixture_with_a_family_of_any_scale(trials, family):
    model = WishartMixture(2, family=family, random_state=0).fit(covariances(trials))
    assert adjusted_rand_score(LABELS, model.labels_) > 0.95


def test_an_outlier_takes_no_cluster_and_a_dead_channel_spoils_no_criterion(trials):
    trials[3] *= 10
    trials[100, 2] = 0
    C = covariances(trials)
    model = WishartMixture(2, random_state=0).fit(C[:60])
    assert adjusted_rand_score(LABELS[:60], model.labels_) > 0.9
    assert model.bic(C) == pytest.approx(model.bic(np.delete(C, 100, 0)))


def test_mixture_of_one_channel(trials):
    model = WishartMixture(2, random_state=0).fit(covariances(trials[:, 1:2]))
    assert adjusted_rand_score(LABELS, model.labels_) > 0.95 and 70 < model.n_ < 140


@pytest.mark.parametrize("family", [te.Huber(), te.Tyler(), STUDENT, "compound"], ids=str)
@pytest.mark.parametrize("value", [0, 3.7])
def test_a_channel_dead_in_one_trial_keeps_the_others_units(trials, family, value):
    units, signals = np.array([1, 1, 1, 1e-8, 1e-8, 1e-8]), trials[:4]
    signals[2, 2] = value
    found = Covariances(family).transform(signals * units[:, None])[2] / np.outer(units, units)
    assert_close(found, Covariances(family).transform(signals)[2], 1e-5)
    assert_close(found, covariances(signals[2] - signals[2].mean(-1, keepdims=True)), 0.5)


def test_covariances_that_do_not_exist_are_refused(trials):
    with pytest.raises(te.EllipError, match="shrinkage"):
        Covariances(te.Tyler()).transform(trials[:10, :, :8])


def test_a_flat_stretch_is_left_out_of_its_trial(trials):
    expected = Covariances().transform([*trials[:3], trials[3, :, :40], trials[4]])
    trials[3, :, 40:] = 0
    assert_close(Covariances().transform(trials[:5]), expected, 1e-7)


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, F32])
def test_singular_matrices_with_rounding_of_any_precision(trials, kind):
    x = torch.tensor(covariances(trials[:32] - trials[:32].mean(1, keepdims=True)))
    found = nn.WishartPool()(x.to(kind).float())
    assert_close(found, nn.WishartPool()(x), 0.05)
    assert nn.WishartBatchNorm(6)(x.to(kind)).isfinite().all()


@pytest.mark.parametrize(
    "build", [lambda: nn.SPDNet([6, 4], 2), lambda: nn.WishartDiscriminant(6, 2)]
)
def test_networks_ignore_each_channels_unit_and_survive_a_nan(trials, build):
    x, units = torch.tensor(covariances(trials), dtype=F32), torch.tensor([1, 1e-8] * 3)
    outputs = []
    for data in (x, x * units * units[:, None]):
        torch.manual_seed(0)
        outputs.append(build()(data))
    assert_close(*outputs, 1e-3)
    head = nn.WishartDiscriminant(6, 2)
    head(x * torch.nan)
    assert head(x).isfinite().all()


def test_learned_settings_that_step_out_of_range_come_back(trials):
    nu, amount = (torch.nn.Parameter(torch.tensor(x, dtype=F64)) for x in (3.0, 0.1))
    x, layer = torch.tensor(trials[:2]), nn.Covariance(te.StudentT(nu), amount)
    expected = layer(x)
    nu.data.neg_(), amount.data.neg_()
    assert_close(layer(x), expected, 1e-9)
    layer(x).square().sum().backward()
    assert nu.grad != 0 and amount.grad != 0


def test_diagnostics_of_one_problem_ignore_its_neighbours():
    S, odd = matrices(3, 50, 3, n=20), 20 * spd(1, 3, condition=1e3)
    S[2, 0] = torch.nan
    fit = te.fit_wishart(S, torch.tensor([20, 2, 20.0]), STUDENT, on_failure="mask")
    alone = te.fit_wishart(S[0], 20, STUDENT)
    for read in (
        lambda fit: diagnostics.outlier_p_values(odd, fit),
        lambda fit: diagnostics.confidence_region(fit).statistic(odd[0]),
    ):
        assert_close(read(fit)[0], read(alone), 1e-6)
        assert read(fit)[1].isfinite().all() and read(fit)[2].isnan().all()
    with pytest.raises(te.InputError, match=r"fit\[1\] failed, or has n"):
        diagnostics.goodness_of_fit(S, fit)
    with pytest.raises(te.InputError, match=r"S\[0\].*not a Hermitian positive"):
        diagnostics.outlier_p_values(-odd, alone)


@pytest.mark.parametrize("kind", ["f4", "f8"])
def test_a_channel_stuck_at_an_offset_is_dropped(trials, kind):
    trials[:, 4] = trials[:, 4, :1]
    signals = trials.astype(kind)
    assert not Covariances(te.Gaussian()).transform(signals)[:, 4].any()
    C = covariances(signals - signals.mean(-1, keepdims=True))
    found, expected = (
        WishartDiscriminantAnalysis().fit(x, LABELS).predict_proba(x)
        for x in (C, np.delete(np.delete(C, 4, 1), 4, 2))
    )
    assert_close(found, expected, 1e-6)


def test_a_quiet_first_batch_does_not_fix_a_channels_unit(trials):
    x, quiet = torch.tensor(covariances(trials), dtype=F32), torch.tensor([1, 1e-6] * 3)
    outputs = []
    for first in (x, x * quiet * quiet[:, None]):
        torch.manual_seed(0)
        head = nn.WishartDiscriminant(6, 2)
        head(first)
        head(x)  # One batch against one could be the bad one.
        outputs.append(head(x))
    assert_close(*outputs, 1e-5)


def test_one_matrix_a_class_gives_no_certainty(trials):
    C = covariances(trials)
    assert WishartDiscriminantAnalysis().fit(C[:2], LABELS[:2]).predict_proba(C).max(1).mean() < 0.9


def test_singular_matrices_of_the_wrong_size_score_low(trials):
    C = covariances(trials[..., :4])
    model = WishartMixture(2, random_state=0).fit(C)
    odd = model.score_samples(np.stack([C[0] * 1e-6, C[0] * 1e6]))
    assert odd.max() < model.score_samples(C).min()


def test_a_few_outliers_take_no_cluster_but_a_small_class_does(trials):
    C = covariances(trials)
    C[:6] *= 1e4
    assert adjusted_rand_score(LABELS, WishartMixture(2, random_state=0).fit(C).labels_) > 0.95
    labels = np.where(np.arange(260) < 6, 2, LABELS)
    assert adjusted_rand_score(labels, WishartMixture(3, random_state=0).fit(C).labels_) > 0.95
