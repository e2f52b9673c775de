import pickle

import numpy as np
import pytest
import torch
from examples.classifiers import with_source
from pyriemann.geometry.distance import distance_riemann
from support import array, matrices, spd, vectors

import torch_ellip as te
from torch_ellip.sklearn import ArtefactDetector, EllipticalCovariance, Recenter, stream

pytestmark = pytest.mark.host


def windows(count, center=None, **options):
    center = torch.eye(4) if center is None else center
    return array(matrices(count, 4, **{"n": 30, "nu": 1e12, "center": center} | options))


def rows(count, center=None):
    return array(vectors(count, 4, nu=1e12, scatter=torch.eye(4) if center is None else center))


# Each estimator, its data, its centre, and how far that may lie from the batch's.
STREAMS = {
    "detector": (ArtefactDetector, windows, lambda x: x.center_, 0.1),
    "Recenter": (Recenter, windows, lambda x: x.centers_[None], 0.1),
    "table": (EllipticalCovariance, rows, lambda x: x.covariance_, 0.25),
}
each_stream = pytest.mark.parametrize(
    ("make", "draw", "center", "near"), STREAMS.values(), ids=STREAMS
)


def streamed(model, X):
    for one in X:
        model.partial_fit(one[None])
    return model


@pytest.mark.parametrize("rate", [0.01, 0.1])
@pytest.mark.parametrize("law", [{}, {"nu": 5.0}, {"n": 3}], ids=["Wishart", "t", "singular"])
def test_the_false_alarm_rate_holds(rate, law, dtype):
    X = windows(7000, dtype=dtype, **law)
    alarms = [
        np.mean(ArtefactDetector(rate).fit(part).predict(X[5000:]) < 0)
        for part in np.split(X[:5000], 20)
    ]
    assert rate / 2 < np.mean(alarms) < 1.5 * rate


def test_artefacts_are_found_though_training_has_some(dtype):
    X, rng = windows(600, dtype=dtype), np.random.default_rng(0)
    model = ArtefactDetector().fit(with_source(X[:300], 10, rng, 0.1))
    dead = X[300:] * np.outer([1, 0, 1, 1], [1, 0, 1, 1])
    for dirty in (with_source(X[300:], 2, rng), 10 * X[300:], X[300:] / 1e3, dead):
        assert np.mean(model.predict(dirty) < 0) > 0.98
    assert np.mean(model.predict(X[300:]) < 0) < 0.03


@each_stream
def test_a_stream_nears_the_batch_and_resists_a_burst(make, draw, center, near):
    X = draw(400, spd(4))
    model, expected = streamed(make(), X), center(make().fit(X))
    assert distance_riemann(center(model), expected) < near
    assert distance_riemann(center(streamed(model, 1e4 * draw(60))), expected) < 3 * near


@each_stream
def test_forgetting_follows_a_change_that_lasts(make, draw, center, near):
    after = draw(500, 50 * spd(4))
    model = streamed(make(half_life=60).fit(draw(1000)), after)
    assert distance_riemann(center(model), center(make().fit(after))) < 3 * near


@each_stream
def test_a_stream_has_constant_memory_and_survives_a_pickle(make, draw, center, near, monkeypatch):
    monkeypatch.setattr(stream, "_NUMBERS", 2048)
    X, model, sizes = draw(6000), make(), []
    for part in np.split(X, 12):
        sizes.append(len(stored := pickle.dumps(model.partial_fit(part))))
        model = pickle.loads(stored)
    assert max(sizes) < 1.05 * sizes[1]
    assert distance_riemann(center(model), center(make().fit(X))) < 2 * near


@pytest.mark.parametrize("make", [ArtefactDetector, Recenter])
@pytest.mark.parametrize("n", [1, 3])
def test_a_stream_may_be_singular_and_start_flat(make, n):
    model, X = make().partial_fit(np.zeros((1, 4, 4))), windows(30, n=n)
    assert make is Recenter or (model.predict(X) == 1).all()
    streamed(model, X)
    assert np.isfinite(model.transform(X) if make is Recenter else model.score_samples(X)).all()


def test_flat_stretches_do_not_stop_a_stream_of_rows():
    X = rows(600)
    X[:30], X[300:500] = 0, X[300]
    model = streamed(EllipticalCovariance(half_life=100), X)
    assert distance_riemann(model.covariance_, np.eye(4)) < 0.7


def test_bad_settings_are_refused():
    with pytest.raises(te.InputError, match="false_alarm_rate"):
        ArtefactDetector(5).fit(windows(9))
    with pytest.raises(te.InputError, match="half_life"):
        Recenter(half_life=0.9).partial_fit(windows(9))
    with pytest.raises(te.InputError, match=r"has 2 matrices.*partial_fit"):
        ArtefactDetector().fit(windows(2))
