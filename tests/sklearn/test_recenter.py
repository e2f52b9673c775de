import datetime

import numpy as np
import pytest
import sklearn
import torch
from pyriemann.geometry.distance import distance_riemann
from pyriemann.geometry.mean import mean_riemann
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from support import array, assert_close, classes, matrices, with_harm

import torch_ellip as te
from torch_ellip.sklearn import CovarianceClassifier, Recenter

pytestmark = pytest.mark.host


def recordings(dtype=torch.float64):
    """Three recordings of the same classes, each with its own gains."""
    X, y = classes(60, 2, dtype, condition=3, n=60, nu=1e12)
    domains = np.array(["ann", "bob", "cy"])[np.arange(120) % 3]
    gains = np.exp(2 * np.random.default_rng(0).normal(size=(3, 4)))[np.arange(120) % 3]
    return X * gains[:, None] * gains[..., None], y, domains, X


def test_each_domain_is_centred_whatever_its_gains(dtype):
    X, _, domains, plain = recordings(dtype)
    found = Recenter().fit_transform(X, domains=domains)
    assert_close(found, Recenter().fit_transform(plain, domains=domains), 1e-8)
    for name in set(domains):
        assert distance_riemann(mean_riemann(found[domains == name]), np.eye(4)) < 0.1


@pytest.mark.parametrize("harm", ["loud", "quiet", "source", "dead"])
def test_artefacts_move_the_centre_less_than_the_frechet_mean(harm):
    X = matrices(60, 6, n=60, nu=1e12)
    dirty = array(with_harm(X, harm, 0.1, 100.0) + 1e-4 * X * (harm == "dead"))
    ours = [Recenter().fit(x).centers_[None] for x in (X, dirty)]
    theirs = [mean_riemann(x) for x in (array(X), dirty)]
    assert distance_riemann(*ours) < distance_riemann(*theirs) / 2


def test_a_new_domain_is_centred_on_its_own_matrices():
    X, _, domains, _ = recordings()
    model, new = (
        Recenter().fit(X[domains != "cy"], domains=domains[domains != "cy"]),
        domains == "cy",
    )
    assert_close(model.transform(X, domains=domains)[new], Recenter().fit_transform(X[new]), 1e-9)
    assert set(model.centers_) == {"ann", "bob"}
    with pytest.raises(te.InputError, match=r"Domain cy has 2 .*partial_fit"):
        model.transform(X[new][:2], domains="cy")
    with pytest.raises(te.InputError, match="enable_metadata_routing"):
        model.transform(X)


def test_domains_reach_it_through_a_pipeline():
    X, y, domains, _ = recordings()
    folds = list(LeaveOneGroupOut().split(X, y, domains))
    assert cross_val_score(CovarianceClassifier(), X, y, cv=folds).mean() < 0.8
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(Recenter(), CovarianceClassifier())
        scores = cross_val_score(pipeline, X, y, cv=folds, params={"domains": domains})
        assert scores.mean() > 0.95
        assert np.mean(pipeline.fit(X, y, domains=domains).predict(X, domains=domains) == y) > 0.95


def test_domains_with_different_null_spaces_become_alike():
    X = array(matrices(2, 40, 4, n=50, nu=1e12))
    maps = np.stack([np.eye(4) - 1 / 4, np.diag([1.0, 0, 1, 1])])[:, None]
    model = Recenter()
    found = model.fit_transform(np.concatenate(maps @ X @ maps), domains=[0] * 40 + [1] * 40)
    assert model.ranks_ == {0: 3, 1: 3}
    assert_close(found.reshape(2, 40, 4, 4).mean(1), np.stack([np.eye(4)] * 2), 0.1)


def test_dates_and_pairs_are_labels():
    X, days = array(matrices(12, 3)), np.arange(2).repeat(6).astype("datetime64[D]")
    model = Recenter()
    expected = model.fit_transform(X, domains=days)
    assert_close(model.transform(X[:1], domains=datetime.date(1970, 1, 1)), expected[:1], 1e-12)
    assert_close(model.fit_transform(X, domains=[(1, k // 6) for k in range(12)]), expected, 1e-12)


@pytest.mark.parametrize("domains", [[0, 1], [0.0] * 8 + [np.nan], [0] * 8 + [None]])
def test_bad_domains_are_refused(domains):
    with pytest.raises(te.InputError, match="domains"):
        Recenter().fit(matrices(9, 3), domains=domains)
