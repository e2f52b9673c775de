import pickle

import joblib
import numpy as np
import pyriemann
import pytest
import sklearn.covariance
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score, log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import STUDENT, array, assert_close, classes, real_data, spd, vectors

import torch_ellip as te
from torch_ellip.sklearn import (
    Covariances,
    EllipticalCovariance,
    WishartDiscriminantAnalysis,
    WishartMixture,
)

pytestmark = pytest.mark.host


def trials():
    X = torch.cat([vectors(20, 60, 4, scatter=scatter).mT for scatter in spd(2, 4)])
    return array(X), np.array(["left", "right"]).repeat(20)


def excused(estimator):
    return {
        "check_complex_data": "complex data is supported",
        "check_sample_weight_equivalence_on_dense_data": "its data has fewer rows than columns",
    }


@parametrize_with_checks([EllipticalCovariance()], expected_failed_checks=excused)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (WishartDiscriminantAnalysis(family=te.StudentT(), priors=[1, 2, 3]), "predict_proba"),
        (WishartMixture(3, random_state=0), "predict_proba"),
        (Covariances(te.Gaussian()), "transform"),
    ],
)
def test_conventions_that_scikit_learn_skips_for_stacks(estimator, method, dtype, tmp_path):
    (X, y), fitted = classes(dtype=dtype), clone(estimator)
    if method != "transform":
        with pytest.raises(NotFittedError):
            getattr(fitted, method)(X)
    before = X.copy(), repr(fitted.get_params())
    assert fitted.fit(X, y) is fitted
    assert np.array_equal(X, before[0]) and repr(fitted.get_params()) == before[1]
    assert all(name.endswith("_") for name in set(vars(fitted)) - set(vars(estimator)))
    expected = getattr(fitted, method)(X)
    assert type(expected) is np.ndarray
    assert_close(getattr(fitted, method)(X[5:6]), expected[5:6], 1e-12)
    joblib.dump(fitted, tmp_path / "model")
    copies = pickle.loads(pickle.dumps(fitted)), joblib.load(tmp_path / "model", mmap_mode="r")
    for other in (*copies, clone(fitted).fit(X[:30], y[:30]).fit(X, y)):
        assert_close(getattr(other, method)(X), expected, 1e-12)
    with pytest.raises(ValueError, match="X must"):
        getattr(fitted, method)(X[0])


def test_pipelines_and_searches():
    X, y = trials()
    ours = make_pipeline(Covariances(), WishartDiscriminantAnalysis())
    grid = {"covariances__family": [te.Tyler(), STUDENT, "compound"]}
    assert GridSearchCV(ours, grid, cv=2, n_jobs=2).fit(X, y).best_score_ > 0.9
    for steps in [
        (pyriemann.estimation.Covariances(), WishartDiscriminantAnalysis()),
        (Covariances(), pyriemann.classification.MDM()),
    ]:
        assert cross_val_score(make_pipeline(*steps), X, y, cv=2).mean() > 0.9
    found = make_pipeline(Covariances(), WishartMixture(random_state=0)).fit_predict(X)
    assert adjusted_rand_score(y, found) > 0.8
    grid = GridSearchCV(WishartMixture(random_state=0), {"n_components": [1, 3]}, cv=2)
    assert grid.fit(classes()[0]).best_params_ == {"n_components": 3}
    grid = GridSearchCV(EllipticalCovariance(), {"family": [te.Gaussian(), te.StudentT()]})
    assert isinstance(grid.fit(array(vectors(300, 3, nu=2.0))).best_estimator_.family_, te.StudentT)


def test_gaussian_covariances_are_the_usual_ones():
    X = trials()[0]
    expected = pyriemann.estimation.Covariances().transform(X)
    assert_close(Covariances(te.Gaussian()).transform(X), expected, 1e-12)
    ours, theirs = EllipticalCovariance(te.Gaussian()), sklearn.covariance.EmpiricalCovariance()
    ours, theirs = ours.fit(X[0].T), theirs.fit(X[0].T)
    for name in ("location_", "covariance_", "precision_"):
        assert_close(getattr(ours, name), getattr(theirs, name), 1e-12)
    assert_close(ours.mahalanobis(X[1].T), theirs.mahalanobis(X[1].T), 1e-12)
    assert_close(ours.score(X[1].T), theirs.score(X[1].T), 1e-12)


@pytest.mark.parametrize("family", [None, te.Tyler(), "compound"])
def test_robust_covariances_are_in_the_datas_units(family, dtype):
    scatter = 1e-12 * spd(3, dtype=dtype)
    X = array(vectors(20_000, 3, dtype=dtype, nu=1e9, scatter=scatter))
    X[:20] *= 1e4
    assert_close(EllipticalCovariance(family).fit(X).covariance_, scatter, 0.04)
    assert_close(Covariances(family).transform(X.T[None])[0], scatter, 0.04)


def test_probabilities_are_calibrated_even_with_a_wrong_n(dtype):
    X, y = classes(1000, dtype=dtype, condition=2)
    for n in (None, 768):
        proba = WishartDiscriminantAnalysis(n).fit(X[:600], y[:600]).predict_proba(X[600:])
        assert abs(proba.max(1).mean() - (proba.argmax(1) == y[600:]).mean()) < 0.05


def test_priors_weights_and_the_published_recipe(dtype):
    X, y = classes(groups=2, dtype=dtype)
    plain = {"n": 10, "family": STUDENT, "denoising": 0, "calibrate": False}
    model = WishartDiscriminantAnalysis(priors=[0.2, 0.8], **plain).fit(X, y)
    laws = [te.fit_wishart(10 * X[y == k], 10, STUDENT).distribution() for k in (0, 1)]
    odds = array(laws[1].log_prob(10 * X) - laws[0].log_prob(10 * X)) + np.log(4)
    assert_close(model.decision_function(X), odds, 1e-3)
    counts = np.arange(len(X)) % 3
    weighted = WishartDiscriminantAnalysis(**plain).fit(X, y, sample_weight=counts)
    repeated = WishartDiscriminantAnalysis(**plain).fit(X.repeat(counts, 0), y.repeat(counts))
    assert_close(weighted.predict_proba(X), repeated.predict_proba(X), 1e-6)


def test_ssvep_across_recordings():
    scores = []
    for subject in range(1, 7):
        data = real_data(f"ssvep/subject{subject:02}.npz")
        X, y = data["cov24"], data["y"]
        for train in data["session"] == np.unique(data["session"])[:, None]:
            model = WishartDiscriminantAnalysis().fit(X[train], y[train])
            loss = log_loss(y[~train], model.predict_proba(X[~train]))
            scores.append((model.score(X[~train], y[~train]), loss))
    accuracy, loss = np.mean(scores, 0)
    assert accuracy > 0.643 + 0.04 and loss < 1
