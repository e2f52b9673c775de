"""Recordings as they come: with flat trials, of unequal length, and through other libraries."""

import mne
import numpy as np
import pandas as pd
import pyriemann
import pytest
from mne.decoding import TemporalFilter
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from support import assert_close, classes

import torch_ellip as te
from torch_ellip import sklearn as ours

pytestmark = pytest.mark.host


@pytest.fixture
def epochs():
    """In volts. One class has an evoked wave and more power, in the first channels."""
    X, y = np.random.default_rng(0).normal(size=(60, 5, 128)), np.arange(60) % 2
    X[y == 1, :2] += np.sin(2 * np.pi * 12 * np.arange(128) / 128)
    return 1e-6 * X, y


@pytest.mark.parametrize("blank", [0, np.nan])
@pytest.mark.parametrize("count", [1, 7])
def test_a_matrix_with_no_data_carries_no_evidence(blank, count, dtype):
    X, y = (x[:80] for x in classes(30, dtype=dtype))
    test = X[:count].copy()
    test[0] = blank
    for make in (ours.CovarianceClassifier, ours.WishartDiscriminantAnalysis):
        model = make().fit(X, y)
        odds = model.predict_proba(test)
        assert_close(odds[0], np.bincount(y) / 80, 1e-12)
        assert_close(odds[1:], model.predict_proba(X)[1:count], 1e-12)
        assert not model.transform(test)[0].any()
    assert ours.WishartMixture(2, random_state=0).fit(X).predict(test)[0] == -1
    assert ours.ArtefactDetector().fit(X).predict(test)[0] == -1
    for make in (ours.TangentSpace, ours.Recenter):
        assert not make().fit(X).transform(test)[0].any()


@pytest.mark.parametrize("family", [None, "gaussian", "tyler", "student", "compound"])
@pytest.mark.parametrize("level", [0, 3e-5, np.nan])
def test_a_flat_trial_aborts_nothing(epochs, family, level):
    X, y = epochs
    make = make_pipeline(ours.Covariances(family), ours.CovarianceClassifier())
    expected = clone(make).fit(X[1:], y[1:]).predict_proba(X[1:])
    X[0] = level
    odds = make.fit(X, y).predict_proba(X)
    assert_close(odds[1:], expected, 1e-4)
    assert_close(odds[0], np.bincount(y[1:]) / 59, 1e-12)


def test_a_mixture_labels_no_data_in_its_training_set():
    X, _ = classes(20)
    X[4] = 0
    labels = ours.WishartMixture(3, random_state=0).fit(X).labels_
    assert np.flatnonzero(labels < 0).tolist() == [4]


def test_unequal_lengths_and_filter_banks(epochs):
    X, model = epochs[0][:12], ours.Covariances()
    trials = [x[:, : 100 + 9 * (k % 3)] for k, x in enumerate(X)]
    assert_close(model.fit_transform(trials), [model.transform(x[None])[0] for x in trials], 1e-7)
    assert_close(
        model.transform(X.reshape(4, 3, 5, -1)).reshape(12, 5, 5), model.transform(X), 1e-7
    )
    series = pd.Series([*trials[:2], trials[2][:, :1]], [3, 4, 5])
    assert_close(model.fit_transform(series)[:1], model.transform(series[:1]), 1e-7)
    trials[7][2, 3] = np.inf
    with pytest.raises(te.InputError, match=r"X\[7\]"):
        model.transform(trials)


def test_a_search_reaches_the_familys_parameters(epochs):
    family = te.StudentT(3)
    for given in (family, "student"):
        pipeline = make_pipeline(ours.Covariances(given), ours.WishartDiscriminantAnalysis())
        search = GridSearchCV(pipeline, {"covariances__family__nu": [7, 9]}, cv=2).fit(*epochs)
        assert search.best_estimator_[0].family.nu in (7, 9) and family.nu == 3
    with pytest.raises(te.InputError, match="no parameter nu"):
        ours.Covariances("tyler").set_params(family__nu=4)
    with pytest.raises(te.InputError, match="huber"):
        ours.Covariances("hubert").transform(epochs[0])


@pytest.mark.parametrize(
    ("last", "columns"), [(ours.TangentSpace, 15), (ours.CovarianceClassifier, 2)]
)
def test_frames_and_feature_counts(epochs, last, columns):
    pipeline = make_pipeline(ours.Covariances(), ours.Recenter(), last())
    found = pipeline.set_output(transform="pandas").fit_transform(*epochs)
    assert isinstance(found, pd.DataFrame) and found.shape == (60, columns)
    assert [step.n_features_in_ for step in pipeline] == [5, 5, 5]
    assert not hasattr(last(), "n_features_in_")


FRONT_ENDS = {
    "ERP": lambda: [pyriemann.estimation.ERPCovariances()],
    "Xdawn": lambda: [pyriemann.estimation.XdawnCovariances(2)],
    "MNE": lambda: [TemporalFilter(8, 16, 128, method="iir"), ours.Covariances()],
}


@pytest.mark.parametrize("front", FRONT_ENDS.values(), ids=FRONT_ENDS)
def test_other_libraries_front_ends_feed_ours(epochs, front):
    with mne.use_log_level("error"):
        X = mne.EpochsArray(epochs[0], mne.create_info(5, 128, "eeg")).get_data()
        for end in ([ours.CovarianceClassifier()], [ours.TangentSpace(), LogisticRegression()]):
            assert cross_val_score(make_pipeline(*front(), *end), X, epochs[1], cv=2).mean() > 0.9
