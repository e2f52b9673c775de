import pytest
import torch
from support import (
    GAUSSIAN,
    STUDENT,
    assert_close,
    assert_same_scatter,
    forms,
    matrices,
    real_data,
    vectors,
)

import torch_ellip as te
from torch_ellip.estimators import windows

pytestmark = pytest.mark.usefixtures("both_paths")


@pytest.mark.parametrize("block", [2**19, 40])
def test_each_pixel_gets_its_windows_fit(block, dtype, monkeypatch):
    monkeypatch.setattr(windows, "block_size", lambda device: block)
    image = vectors(7, 9, 2, dtype=dtype)
    fit = te.fit_windows(image, (3, 5), STUDENT)
    for (row, column), (top, left) in [((3, 4), (2, 2)), ((0, 0), (0, 0)), ((6, 7), (4, 4))]:
        alone = te.fit_elliptical(image[top : top + 3, left : left + 5].flatten(0, 1), STUDENT)
        assert_same_scatter(fit.scatter[row, column], alone.scatter, 1e-9)
        distance = forms(image[row, column][None], alone.location, alone.scatter)[0]
        assert_close(fit.mahalanobis[row, column], distance, 1e-9)


def test_an_image_of_matrices(dtype):
    image = matrices(5, 6, 3, dtype=dtype)
    alone = te.fit_wishart(image[1:4, 2:5].flatten(0, 1), 10, STUDENT).center
    assert_same_scatter(te.fit_windows(image, 3, STUDENT, n=10).scatter[2, 3], alone, 1e-9)


@pytest.mark.parametrize("filler", [torch.nan, 0])
def test_no_data_regions_spoil_no_good_pixel(filler, dtype):
    image = vectors(14, 14, 2, dtype=dtype)
    image[:7, :7] = filler
    fit = te.fit_windows(image, 5, te.Tyler(), 0, on_failure="mask")
    assert not fit.converged[:7, :7].any() and fit.converged.sum() == 14 * 14 - 49
    window = image[5:10, 5:10].flatten(0, 1)
    alone = te.fit_elliptical(window[window[:, 0].abs() > 0], te.Tyler(), 0)
    assert_same_scatter(fit.scatter[7, 7], alone.scatter, 1e-8)
    with pytest.raises(te.InputError, match=r"image\[0, 0\].*mask"):
        te.fit_windows(image, 5, te.Tyler(), 0)


def test_progress_bar_and_refusals(capsys):
    te.fit_windows(vectors(5, 5, 2), 3, progress=True)
    assert "25/25" in capsys.readouterr().err
    for size in (4, 7, (3, 3, 3)):
        with pytest.raises(te.InputError, match="size must be odd"):
            te.fit_windows(vectors(5, 5, 2), size)


@pytest.mark.host
def test_the_corner_reflector_stands_out():
    image = real_data("polsar_slc_riobranco.npz")["S"]
    distances = te.fit_windows(image, 7, te.Tyler(), 0).mahalanobis
    assert divmod(int(distances.argmax()), 50) == (50, 25)
    # A sample covariance absorbs the reflector, so no distance under it can pass 49.
    assert distances.max() > 3 * te.fit_windows(image, 7, te.Gaussian(), 0).mahalanobis.max()


@pytest.mark.parametrize("options", [{"location": 0}, {}, {"shrinkage": 0.1}], ids=str)
def test_tylers_distances_are_under_the_scaled_scatter(options, dtype):
    image = vectors(6, 8, 2, dtype=dtype)
    image[2, 3] = 0
    fit = te.fit_windows(image, (3, 5), te.Tyler(), **options)
    for (row, column), (top, left) in [((2, 3), (1, 1)), ((0, 1), (0, 0)), ((5, 6), (3, 3))]:
        window = image[top : top + 3, left : left + 5].flatten(0, 1)
        alone = te.fit_elliptical(window, te.Tyler(), **options)
        distance = forms(image[row, column][None], alone.location, alone.scaled_scatter())[0]
        assert_close(1 + fit.mahalanobis[row, column], 1 + distance, 1e-6)


def test_an_image_of_matrices_can_estimate_n():
    fit = te.fit_windows(matrices(9, 9, 3, n=20, nu=GAUSSIAN), 9)
    assert fit.n.shape == (9, 9) and 17 < fit.n[4, 4] < 24
