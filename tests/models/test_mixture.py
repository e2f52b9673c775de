"""The mixture, by default, on hard clusters and dirty data."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from support import (
    F64,
    LABELS,
    array,
    assert_close,
    classes,
    drawn_classes,
    near_identity,
    sample_covariances,
    spd,
)

import torch_ellip as te
from torch_ellip.models import expectation, search
from torch_ellip.sklearn import WishartMixture

pytestmark = pytest.mark.host


def one_quiet():
    X, y = drawn_classes([torch.eye(8, dtype=F64) * size for size in (1, 1.5)], [100, 100], 100)
    return torch.cat([X[:1] * 1e-4, X[1:]]), y


CLUSTERS = {
    "one quiet matrix": one_quiet,
    "30 beside 5,000": lambda: drawn_classes(
        [torch.eye(4, dtype=F64), near_identity(4, 2.5)], [5000, 30], 50
    ),
    "30 beside 50,000": lambda: drawn_classes(
        [torch.eye(3, dtype=F64), near_identity(3, 2.5)], [50_000, 30], 100
    ),
    "20 equal clusters": lambda: drawn_classes(
        [near_identity(4, 1.5) for _ in range(20)], [40] * 20, 200
    ),
    "copies": lambda: (spd(2, 3, condition=1.2).repeat_interleave(20, 0), np.arange(40) // 20),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make", CLUSTERS.values(), ids=CLUSTERS)
def test_the_mixture_finds_hard_clusters(make, seed):
    X, y = make()
    assert (
        adjusted_rand_score(y, WishartMixture(y.max() + 1, random_state=seed).fit_predict(X)) > 0.95
    )


def test_hard_clusters_include_a_small_one():
    X, y = drawn_classes([torch.eye(4, dtype=F64), near_identity(4, 4.0)], [5000, 30], 40)
    assert (
        adjusted_rand_score(y, WishartMixture(2, hard=True, random_state=0).fit_predict(X)) > 0.95
    )


def test_the_mixtures_answer_does_not_depend_on_its_blocks(monkeypatch):
    X, _ = drawn_classes([near_identity(3, 2) for _ in range(4)], [50] * 4, 30)
    expected = te.models.fit_mixture(X, 4, seed=0).centers
    monkeypatch.setattr(expectation, "_PAIRS", 1)
    assert_close(te.models.fit_mixture(X, 4, seed=0).centers, expected, 1e-8)


@pytest.mark.parametrize("family", [None, te.Kotz(1, 1, 1), te.Weibull(0.7, 1)], ids=str)
def test_mixture_with_a_family_of_any_scale(trials, family):
    model = WishartMixture(2, family=family, random_state=0).fit(sample_covariances(trials))
    assert adjusted_rand_score(LABELS, model.labels_) > 0.95


def test_an_outlier_takes_no_cluster_and_a_dead_channel_spoils_no_criterion(trials):
    trials[3] *= 10
    trials[100, 2] = 0
    C = sample_covariances(trials)
    model = WishartMixture(2, random_state=0).fit(C[:60])
    assert adjusted_rand_score(LABELS[:60], model.labels_) > 0.9
    assert model.bic(C) == pytest.approx(model.bic(np.delete(C, 100, 0)))


def test_mixture_of_one_channel(trials):
    model = WishartMixture(2, random_state=0).fit(sample_covariances(trials[:, 1:2]))
    assert adjusted_rand_score(LABELS, model.labels_) > 0.95 and 70 < model.n_ < 140


def test_singular_matrices_of_the_wrong_size_score_low(trials):
    C = sample_covariances(trials[..., :4])
    model = WishartMixture(2, random_state=0).fit(C)
    odd = model.score_samples(np.stack([C[0] * 1e-6, C[0] * 1e6]))
    assert odd.max() < model.score_samples(C).min()


def test_a_few_outliers_take_no_cluster_but_a_small_class_does(trials):
    C = sample_covariances(trials)
    C[:6] *= 1e4
    assert adjusted_rand_score(LABELS, WishartMixture(2, random_state=0).fit(C).labels_) > 0.95
    labels = np.where(np.arange(260) < 6, 2, LABELS)
    assert adjusted_rand_score(labels, WishartMixture(3, random_state=0).fit(C).labels_) > 0.95


@pytest.mark.parametrize("hard", [False, True])
def test_mixture_finds_the_clusters_their_number_and_outliers(hard, dtype):
    X, y = classes(150, dtype=dtype, n=30)
    models = [WishartMixture(k, hard=hard, random_state=0).fit(X) for k in (2, 3, 4)]
    assert np.argmin([model.bic(X) for model in models]) == 1
    model = models[1]
    assert adjusted_rand_score(y, model.labels_) > 0.97
    assert abs(model.n_ / 30 - 1) < 0.1 and abs(model.family_.b / 2.5 - 1) < 0.25
    X[0], X[1] = 1e4 * X[0], array(spd(4, dtype=dtype, condition=1e4))
    assert set(model.score_samples(X).argsort()[:2]) == {0, 1}


def test_mixture_recovers_from_an_empty_cluster(monkeypatch):
    (X, y), seeds = classes(n=30), search.seeds
    monkeypatch.setattr(search, "seeds", lambda *a: seeds(*a)[:, [0, 0, 0]])
    assert adjusted_rand_score(y, WishartMixture(3, random_state=0).fit_predict(X)) > 0.9
