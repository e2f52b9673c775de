import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from support import array, assert_close, spd, vectors

import torch_ellip as te
from torch_ellip.sklearn import EllipticalCovariance

pytestmark = pytest.mark.host


def test_the_covariance_is_that_of_the_law():
    scatter = spd(3)
    model = EllipticalCovariance(te.StudentT()).fit(X := vectors(40_000, 3, scatter=scatter))
    assert_close(model.scatter_, scatter, 0.03)
    assert_close(model.covariance_, scatter * 5 / 3, 0.05)
    assert_close(model.precision_ @ model.covariance_, np.eye(3), 1e-9)
    gaps = array(X[:5]) - model.location_
    assert_close(model.mahalanobis(X[:5]), ((gaps @ model.precision_) * gaps).sum(1), 1e-9)


def test_a_law_with_no_covariance_takes_the_rows_own_factor():
    model = EllipticalCovariance(te.StudentT(1.5)).fit(X := vectors(200, 3))
    assert_close(model.mahalanobis(X).mean(), 3, 1e-9)


@pytest.mark.parametrize("family", [None, "gaussian", "student", "tyler", "compound"])
@pytest.mark.parametrize("kind", ["constant", "duplicated", "referenced"])
def test_dependent_columns(kind, family, single):
    X = vectors(80, 3, dtype=single) * torch.tensor([1e-6, 2e-6, 3e-6])
    X[0] *= 1e3
    row = {"constant": [0, 0, 0], "duplicated": [0, 1, 0], "referenced": [-1, -1, -1]}[kind]
    mixing = torch.cat([torch.eye(3), torch.tensor([row])]).to(single)
    offset = torch.tensor([0, 0, 0, 0.1 * (kind == "constant")])
    whole, part = (EllipticalCovariance(family).fit(x) for x in (X @ mixing.T + offset, X))
    assert_close(whole.covariance_, array(mixing) @ part.covariance_ @ array(mixing).T, 1e-3)
    assert_close(whole.location_, array(mixing) @ part.location_ + array(offset), 1e-3)
    assert_close(whole.mahalanobis(X @ mixing.T + offset), part.mahalanobis(X), 1e-3)
    assert_close(whole.score(X @ mixing.T + offset), part.score(X), 1e-3)


def test_few_rows_and_gaps():
    X = array(vectors(40, 6))
    with pytest.raises(te.InputError, match="too few samples"):
        EllipticalCovariance().fit(X[:5])
    X[3, 2] = np.nan
    with pytest.raises(te.InputError, match='nan_policy="omit"'):
        EllipticalCovariance().fit(X)
    found = EllipticalCovariance(nan_policy="omit").fit(X).covariance_
    assert_close(found, te.fit_elliptical(X, te.Huber(), nan_policy="omit").scatter, 1e-9)


@pytest.mark.parametrize("kind", ["float64", "Float64", object])
def test_rows_with_gaps_are_scored_on_their_known_columns(kind):
    X = array(vectors(80, 4))
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    frame = pd.DataFrame(X).astype("Float64").astype(kind)
    model = EllipticalCovariance(te.StudentT(5), nan_policy="omit").fit(frame)
    distances, logs = [], []
    for row, own in zip(X - model.location_, ~np.isnan(X)):
        block = np.ix_(own, own)
        distances.append(row[own] @ np.linalg.solve(model.covariance_[block], row[own]))
        logs.append(scipy.stats.multivariate_t(None, model.scatter_[block], 5).logpdf(row[own]))
    assert_close(model.mahalanobis(frame), np.array(distances), 1e-10)
    assert model.score(frame) == pytest.approx(np.mean(logs))
    with pytest.raises(ValueError, match="NaN"):
        model.set_params(nan_policy="raise").score(frame)
