import numpy as np
import pytest
import real_data as splits
import torch
from examples.classifiers import with_source
from pyriemann.geometry.distance import distance_riemann
from sklearn.metrics import log_loss, recall_score
from support import GAUSSIAN, array, assert_close, classes, matrices, real_data, spd

from torch_ellip.sklearn import CovarianceClassifier, WishartDiscriminantAnalysis

pytestmark = pytest.mark.host


def halves(X, y):
    return X[::2], y[::2], X[1::2], y[1::2]


def test_it_is_near_the_bayes_rule_and_calibrated(dtype):
    centers = spd(3, 4, dtype=dtype, condition=2.5)
    C = torch.cat([matrices(600, 4, n=20, dtype=dtype, nu=GAUSSIAN, center=x) for x in centers])
    X, y, test, truth = halves(array(C / 20), np.arange(3).repeat(600))
    forms = np.einsum("kij,nji->nk", np.linalg.inv(array(centers)), test).real
    logits = -(20 if dtype.is_complex else 10) * (forms + np.linalg.slogdet(array(centers))[1])
    best, odds = (
        torch.tensor(logits).softmax(-1),
        CovarianceClassifier().fit(X, y).predict_proba(test),
    )
    assert log_loss(truth, odds) < log_loss(truth, best) + 0.04
    assert abs(odds.max(1).mean() - np.mean(odds.argmax(1) == truth)) < 0.03


def test_it_learns_a_boundary_that_centres_miss():
    """The classes differ in one quiet direction, and vary far more in the others."""
    rng, y = np.random.default_rng(0), np.arange(800) // 400
    logs = rng.normal(size=(800, 1)) * [1, 1, -1, 0] + 0.05 * rng.normal(size=(800, 4))
    logs[:, 0] += 0.4 * y
    X, y, test, truth = halves(np.exp(logs)[..., None] * np.eye(4), y)
    assert WishartDiscriminantAnalysis().fit(X, y).score(test, truth) < 0.9
    assert CovarianceClassifier().fit(X, y).score(test, truth) > 0.97


def test_dirty_training_and_test_trials_cost_little(dtype):
    X, y, test, truth = halves(*classes(120, dtype=dtype, n=40, nu=GAUSSIAN, p=8, condition=3))
    rng, clean = np.random.default_rng(0), CovarianceClassifier().fit(X, y)
    expected = clean.score(test, truth)
    dirty = CovarianceClassifier().fit(with_source(X, 1e3, rng, 0.1), y)
    assert dirty.score(test, truth) > expected - 0.02
    assert clean.score(with_source(test, 3, rng), truth) > expected - 0.1 > 0.85


@pytest.mark.parametrize("each", [1, 2, 3])
@pytest.mark.parametrize("n", [3, 40])
def test_a_few_trials_a_class_of_any_rank(each, n, dtype):
    X, y = classes(50, dtype=dtype, n=n, nu=GAUSSIAN, condition=100)
    rows = np.concatenate([np.flatnonzero(y == k)[:each] for k in range(3)])
    assert CovarianceClassifier().fit(X[rows], y[rows]).score(X, y) > (0.9 if n > 3 else 0.45)


def test_one_singular_trial_of_each_of_two_classes():
    X = array(matrices(2, 8, n=7))
    assert CovarianceClassifier().fit(X, [0, 1]).predict(X).tolist() == [0, 1]


def test_class_weights():
    X, y = classes(400, 2, n=5, condition=3, nu=GAUSSIAN)
    rows = np.r_[np.flatnonzero(y == 0)[:200], np.flatnonzero(y == 1)[:20]]
    recalls = {}
    for name, weight in {"none": None, "balanced": "balanced", "given": {1: 10}}.items():
        model = CovarianceClassifier(class_weight=weight).fit(X[rows], y[rows])
        assert_close(model.priors_, [10 / 11, 1 / 11] if weight is None else [0.5, 0.5], 1e-9)
        recalls[name] = recall_score(y, model.predict(X))
    assert min(recalls["balanced"], recalls["given"]) > recalls["none"] + 0.15


def test_a_weight_of_zero_is_absence_and_the_weights_have_no_unit():
    X, y = classes(20)
    expected = CovarianceClassifier().fit(X[5:], y[5:]).predict_proba(X)
    spoiled, weights = X.copy(), 7.0 * (np.arange(60) >= 5)
    spoiled[:5, 0] = np.nan
    assert_close(CovarianceClassifier().fit(spoiled, y, weights).predict_proba(X), expected, 1e-6)


@pytest.mark.parametrize("make", [CovarianceClassifier, WishartDiscriminantAnalysis])
def test_transform_is_the_distance_to_each_centre(make, dtype):
    X, y = classes(10, dtype=dtype)
    model = make().fit(X, y)
    expected = [[distance_riemann(x, center) for center in model.centers_] for x in X]
    assert_close(model.transform(X), expected, 1e-8)


def test_ssvep_across_recordings():
    real_data("ssvep/subject06.npz")
    scores = [CovarianceClassifier().fit(*s[:2]).score(*s[2:]) for s in splits.ssvep_splits()]
    assert np.mean(scores) >= 0.73
