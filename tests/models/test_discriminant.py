"""The classifier, by default, under each kind of harm."""

import numpy as np
import pytest
import real_data as splits_of
import torch
from pyriemann.classification import MDM
from support import (
    DATA,
    F64,
    LABELS,
    array,
    assert_close,
    drawn_classes,
    near_identity,
    real_data,
    sample_covariances,
    spd,
    with_harm,
)

import torch_ellip as te
from torch_ellip.models import validation
from torch_ellip.sklearn import Covariances, WishartDiscriminantAnalysis

pytestmark = pytest.mark.host


@pytest.mark.parametrize("harm", ["loud", "quiet", "source", "dead"])
@pytest.mark.parametrize("share", [0.014, 0.1])
@pytest.mark.parametrize("differ", ["in power", "in shape"])
def test_artefacts_in_one_class_cost_little(differ, share, harm, dtype):
    identity = torch.eye(8, dtype=dtype)
    centers = identity, 1.13 * identity if differ == "in power" else near_identity(8, 0.5, dtype)
    (X, y), test = drawn_classes(centers, [72, 72], 50), drawn_classes(centers, [1000, 1000], 50)
    clean = WishartDiscriminantAnalysis().fit(X, y).score(*test)
    X[:72] = with_harm(X[:72], harm, share, 100.0)
    assert WishartDiscriminantAnalysis().fit(X, y).score(*test) > clean - 0.03 > 0.72


@pytest.mark.parametrize("harm", ["loud", "quiet", "source", "dead"])
def test_artefacts_in_the_test_data_leave_it_right_and_calibrated(harm, dtype):
    centers = [near_identity(10, 0.6, dtype) for _ in range(3)]
    (X, y), (test, truth) = (
        drawn_classes(centers, [60] * 3, 40),
        drawn_classes(centers, [500] * 3, 40),
    )
    model = WishartDiscriminantAnalysis().fit(X, y)
    odds = model.predict_proba(with_harm(test, harm, 1.0))
    accuracy = (odds.argmax(1) == truth).mean()
    assert accuracy > model.score(test, truth) - 0.08 and odds.max(1).mean() < accuracy + 0.06


def emg_splits():
    real_data("myo_emg.npz").close()
    return [(X, y, test[::3], truth[::3]) for X, y, test, truth in splits_of.emg_splits(DATA)]


def ssvep_splits():
    real_data("ssvep/subject01.npz").close()
    return splits_of.ssvep_splits(DATA)


@pytest.mark.parametrize("splits", [ssvep_splits, emg_splits])
def test_on_real_recordings_it_keeps_up_with_mdm_under_each_harm(splits):
    scores = []
    for X, y, test, truth in splits():
        test = torch.from_numpy(test).double()
        noisy = test.clone()
        noisy[:, 2, 2] += 0.3 * test.diagonal(0, 1, 2).sum(-1)
        dead = with_harm(test, "dead", 1.0) + 1e-6 * test
        tests = test, noisy, dead, *(with_harm(test, "source", 1.0, size) for size in (0.1, 3))
        models = WishartDiscriminantAnalysis().fit(X, y), MDM().fit(X, y)
        scores.append([[model.score(array(x), truth) for x in tests] for model in models])
    ours, theirs = np.mean(scores, 0)
    assert (ours > theirs - 0.015).all() and ours[0] >= 0.73


@pytest.mark.parametrize(("p", "n"), [(4, 20), (22, 100)])
def test_a_small_class_is_recalled_as_well_as_a_large_one(p, n):
    recalls = []
    for _ in range(20):
        centers = torch.eye(p, dtype=F64), near_identity(p, 5 / n**0.5)
        model = WishartDiscriminantAnalysis(priors=[1, 1]).fit(
            *drawn_classes(centers, [200, 10], n)
        )
        test, truth = drawn_classes(centers, [300, 300], n)
        recalls.append((model.predict(test) == truth).reshape(2, -1).mean(1))
    assert np.ptp(np.mean(recalls, 0)) < 0.1 and np.ptp(recalls, axis=1).mean() < 0.2


@pytest.mark.parametrize("count", [1, 2, 3])
def test_it_matches_mdm_from_one_matrix_a_class(count):
    scores, rng = [], np.random.default_rng(0)
    for X, y, test, truth in emg_splits():
        for _ in range(4):
            rows = np.concatenate(
                [rng.choice(np.flatnonzero(y == k), count, False) for k in np.unique(y)]
            )
            models = WishartDiscriminantAnalysis(), MDM()
            scores.append([model.fit(X[rows], y[rows]).score(test, truth) for model in models])
    assert np.diff(np.mean(scores, 0)) < 0.015


def test_singular_matrices_are_classified_nearly_as_by_the_true_law(dtype):
    centers = torch.eye(8, dtype=dtype), near_identity(8, 1.5, dtype)
    train, test = drawn_classes(centers, [100, 100], 5), drawn_classes(centers, [1000, 1000], 5)
    exact = WishartDiscriminantAnalysis(5, te.Gaussian()).fit(*train).score(*test)
    assert WishartDiscriminantAnalysis().fit(*train).score(*test) > exact - 0.04


@pytest.mark.parametrize("p", [1, 2, 3, 4])
def test_few_channels_leave_some_to_judge_by(p, dtype):
    identity = torch.eye(p, dtype=dtype)
    centers = identity, 3 * near_identity(p, 0.5, dtype)
    model = WishartDiscriminantAnalysis().fit(*drawn_classes(centers, [300, 300], 40))
    test, truth = drawn_classes(centers, [1000, 1000], 40)
    wild = torch.stack([near_identity(p, 8.0, dtype) for _ in range(50)])
    assert model.score(test, truth) > 0.95 and np.isfinite(model.predict_proba(wild)).all()


def test_classes_of_copies_classify_new_matrices():
    centers = torch.stack([spd(6), 3 * spd(6)])
    model = WishartDiscriminantAnalysis().fit(centers.repeat(5, 1, 1), [0, 1] * 5)
    assert model.score(*drawn_classes(centers, [100, 100], 100)) > 0.95


@pytest.mark.parametrize("gain", [0, 1e-3])
@pytest.mark.parametrize("count", [8, 10, 15, 30])
def test_a_channel_that_is_dead_in_many_training_trials(count, gain):
    centers = [k * torch.eye(6, dtype=F64) for k in (1, 2)]
    X, y = drawn_classes(centers, [20, 20], 30)
    rows = torch.cat([torch.arange(15), torch.arange(20, 35)])[:count]
    X[rows, 0] *= gain
    X[rows, :, 0] *= gain
    assert (
        WishartDiscriminantAnalysis().fit(X, y).score(*drawn_classes(centers, [200, 200], 30))
        > 0.97
    )


def test_a_channel_that_is_dead_in_a_whole_class_is_named():
    X, y = drawn_classes([spd(6)] * 3, [20] * 3, 30)
    X[20:40, 4] = X[20:40, :, 4] = 0
    with pytest.raises(te.InputError, match="Channel 4 is zero in every matrix of class number 1"):
        WishartDiscriminantAnalysis().fit(X, y)


@pytest.mark.parametrize("counts", [(5000, 30), (2, 1)])
def test_a_distinct_rare_class_is_recalled_under_its_own_prior(counts):
    centers = torch.eye(4, dtype=F64), torch.diag(torch.tensor([9, 1, 1, 1 / 9], dtype=F64))
    # One pair can agree by chance, which makes every new matrix look noisy.
    models = [
        WishartDiscriminantAnalysis().fit(*drawn_classes(centers, counts, 40)) for _ in range(8)
    ]
    assert np.mean([x.score(*drawn_classes(centers, [300, 300], 40)) for x in models]) > 0.97


def test_matrices_of_rank_one_are_classified_nearly_as_by_the_true_law():
    roots, labels = (
        torch.stack([torch.eye(8, dtype=F64), 1.5 * near_identity(8, 2.0)]),
        torch.arange(2400) % 2,
    )
    x = roots[labels] @ torch.randn(2400, 8, 1, dtype=F64)
    law = torch.distributions.MultivariateNormal(x.new_zeros(8), roots @ roots)
    best = (law.log_prob(x.mT).argmax(-1) == labels)[400:].double().mean()
    model = WishartDiscriminantAnalysis().fit((x @ x.mT)[:400], labels[:400])
    assert model.score((x @ x.mT)[400:], labels[400:]) > best - 0.03


def test_unequal_classes_are_not_padded_to_the_largest():
    counts = torch.tensor([3000, *[2] * 100, *[40] * 10, 1])
    labels = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    classes, seen = validation.Classes.of(labels, counts), []

    def fit(members, weights):
        seen.append(members.numel())
        return ((labels[members] * weights).sum(-1) / weights.sum(-1))[..., None, None]

    assert_close(classes.centers(fit, torch.ones(len(labels))).flatten(), range(len(counts)), 1e-6)
    assert sum(seen) < 2 * len(labels) and len(classes.held_out(8)) < 500


@pytest.mark.parametrize("kind", ["f4", "f8"])
@pytest.mark.parametrize("size", [10, 1e4])
def test_artefacts_beyond_the_centres_breakdown_leave_the_classifier_alone(trials, kind, size):
    trials[:12:2] += size * np.arange(1, 7)[:, None] * trials[-6:, :1]
    C = sample_covariances(trials).astype(kind)
    assert WishartDiscriminantAnalysis().fit(C[:40], LABELS[:40]).score(C[40:], LABELS[40:]) > 0.97


@pytest.mark.parametrize("kind", ["f4", "f8"])
def test_a_channel_stuck_at_an_offset_is_dropped(trials, kind):
    trials[:, 4] = trials[:, 4, :1]
    signals = trials.astype(kind)
    assert not Covariances(te.Gaussian()).transform(signals)[:, 4].any()
    C = sample_covariances(signals - signals.mean(-1, keepdims=True))
    found, expected = (
        WishartDiscriminantAnalysis().fit(x, LABELS).predict_proba(x)
        for x in (C, np.delete(np.delete(C, 4, 1), 4, 2))
    )
    assert_close(found, expected, 1e-6)


def test_one_matrix_a_class_gives_no_certainty(trials):
    C = sample_covariances(trials)
    assert WishartDiscriminantAnalysis().fit(C[:2], LABELS[:2]).predict_proba(C).max(1).mean() < 0.9
