import numpy as np
import pytest
import scipy.linalg
import torch
from support import array, assert_close, matrices, with_harm

import torch_ellip as te
from torch_ellip.sklearn import TangentSpace

pytestmark = pytest.mark.host


def test_features_are_the_whitened_logarithm(dtype):
    X = array(matrices(30, 4, dtype=dtype))
    space = TangentSpace().fit(X)
    features = space.transform(X)
    assert features.shape == (30, 16 if dtype.is_complex else 10) and features.dtype == float
    assert_close(space.center_, te.fit_center(X).center, 1e-3)
    root = np.linalg.inv(scipy.linalg.sqrtm(space.center_))
    logs = np.array([scipy.linalg.logm(root @ x @ root) for x in X])
    assert_close(features @ features.T, np.einsum("aij,bji->ab", logs, logs).real, 1e-9)


@pytest.mark.parametrize("n", [2, 10])
@pytest.mark.parametrize("referenced", [False, True])
def test_the_inverse_gives_the_matrices_back(n, referenced, dtype):
    X, reference = array(matrices(40, 5, n=n, dtype=dtype)), np.eye(5) - referenced / 5
    X = reference @ X @ reference
    space = TangentSpace().fit(X)
    assert len(space.channels_) == 5 - referenced
    assert_close(space.inverse_transform(space.transform(X)), X, 1e-8)


def test_features_have_no_units_and_resist_artefacts(dtype):
    X, units = matrices(60, 4, n=50, nu=1e12, dtype=dtype), torch.tensor([1e-13, 1e-5, 1, 1e4])
    expected = TangentSpace().fit_transform(X)
    assert_close(TangentSpace().fit_transform(X * units.double() * units[:, None]), expected, 1e-6)
    dirty = TangentSpace().fit(with_harm(X, "loud", 0.1))
    assert_close(dirty.transform(X), expected, 0.15)


def test_bad_features_are_refused():
    space = TangentSpace().fit(matrices(9, 3))
    with pytest.raises(te.InputError, match=r"shape \(N, 6\)"):
        space.inverse_transform(np.zeros((2, 5)))
    with pytest.raises(te.InputError, match=r"X\[0, 0\] is NaN"):
        space.inverse_transform(np.full((2, 6), np.nan))
