"""Covariances of trials with dead channels and flat stretches."""

import numpy as np
import pytest
from support import STUDENT, assert_close, sample_covariances

import torch_ellip as te
from torch_ellip.sklearn import Covariances

pytestmark = pytest.mark.host


@pytest.mark.parametrize("family", [None, te.Tyler(), te.StudentT(), "compound"], ids=str)
@pytest.mark.parametrize("zeros", [0.8, 0.9, 0.95, 0.99])
@pytest.mark.parametrize("offset", [0, 7])
def test_a_channel_that_is_mostly_flat_keeps_its_variance(zeros, offset, family):
    X = np.random.default_rng(0).standard_normal((3, 8, 1000))
    X[1, 2, : round(1000 * zeros)] = 0
    expected = X[1].var(-1)
    X[1, 0, :5] = 1e4
    found = Covariances(family).transform(X + offset)
    assert np.abs(np.log(found[1].diagonal() / expected)).max() < np.log(4)
    assert_close(found[0], Covariances(family).transform(X[:1])[0], 1e-6)


def test_channels_that_mostly_agree_keep_their_difference():
    X = np.random.default_rng(0).standard_normal((2, 4, 1000))
    X[1, 1, :950] = X[1, 0, :950]
    assert_close(np.linalg.eigvalsh(Covariances().transform(X)[1])[0], 0.05, 0.5)


@pytest.mark.parametrize("family", [te.Huber(), te.Tyler(), STUDENT, "compound"], ids=str)
@pytest.mark.parametrize("value", [0, 3.7])
def test_a_channel_dead_in_one_trial_keeps_the_others_units(trials, family, value):
    units, signals = np.array([1, 1, 1, 1e-8, 1e-8, 1e-8]), trials[:4]
    signals[2, 2] = value
    found = Covariances(family).transform(signals * units[:, None])[2] / np.outer(units, units)
    assert_close(found, Covariances(family).transform(signals)[2], 1e-5)
    assert_close(found, sample_covariances(signals[2] - signals[2].mean(-1, keepdims=True)), 0.5)


def test_covariances_that_do_not_exist_are_refused(trials):
    with pytest.raises(te.EllipError, match="shrinkage"):
        Covariances(te.Tyler()).transform(trials[:10, :, :8])


def test_a_flat_stretch_is_left_out_of_its_trial(trials):
    expected = Covariances().transform([*trials[:3], trials[3, :, :40], trials[4]])
    trials[3, :, 40:] = 0
    assert_close(Covariances().transform(trials[:5]), expected, 1e-7)
