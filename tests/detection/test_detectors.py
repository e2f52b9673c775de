import pickle

import pytest
import torch
from support import C128, GAUSSIAN, STUDENT, assert_close, forms, gradcheck, spd, vectors

import torch_ellip as te
from torch_ellip.detection import amf, anmf, rx

DETECTORS = {"anmf": anmf, "amf": amf, "rx": lambda x, steering, fit, **o: rx(x, fit, **o)}


def correlated(p, dtype, rho=0.9):
    places = torch.arange(p)
    return (rho ** (places[:, None] - places).abs().double()).to(dtype)


def alarms(detector, fit, scatter, nu, rate, cells=100, **options):
    x = vectors(
        cells, *fit.converged.shape, len(scatter), dtype=scatter.dtype, nu=nu, scatter=scatter
    )
    found = detector(x, torch.ones(len(scatter)), fit, **options).p_value
    return float((found <= rate).double().mean()) / rate


def test_statistics_broadcast_and_have_gradients(dtype):
    X, x, s = (
        vectors(3, 20, 4, dtype=dtype),
        vectors(5, 1, 3, 4, dtype=dtype),
        vectors(2, 1, 4, dtype=dtype),
    )
    fit = te.fit_elliptical(X, STUDENT)
    z, inverse = x - fit.location, torch.linalg.inv(fit.scatter)

    def form(a, b):
        return torch.einsum("...i,...ij,...j->...", a.conj(), inverse, b).abs()

    assert_close(rx(x, fit).statistic, form(z, z), 1e-10)
    assert_close(amf(x, s, fit).statistic, form(s, z) ** 2 / form(s, s), 1e-10)
    found = anmf(x, s, fit, draws=512)
    assert_close(found.statistic, form(s, z) ** 2 / form(s, s) / form(z, z), 1e-10)
    assert_close(found.p_value[4, 1], anmf(x[4, 0], s[1], fit, draws=512).p_value, 1e-12)
    assert gradcheck(lambda X: anmf(x, s, te.fit_elliptical(X)).statistic, X)


@pytest.mark.parametrize("detector", DETECTORS.values(), ids=DETECTORS)
@pytest.mark.parametrize("location", [0, "joint"])
def test_the_formulas_hold_for_a_sample_covariance(location, detector, dtype):
    scatter = spd(5, dtype=dtype)
    fit = te.fit_elliptical(
        vectors(4000, 8, 5, dtype=dtype, nu=GAUSSIAN, scatter=scatter), location=location
    )
    for rate in (0.3, 0.01):
        assert abs(alarms(detector, fit, scatter, GAUSSIAN, rate, 25) - 1) < 0.2


@pytest.mark.parametrize("nu", [1.0, GAUSSIAN])
@pytest.mark.parametrize("n", [10, 32, 170])
def test_tylers_anmf_holds_on_any_texture(n, nu, dtype):
    scatter = spd(8, dtype=dtype, condition=1e3)
    fit = te.fit_elliptical(vectors(1000, n, 8, dtype=dtype, nu=nu, scatter=scatter), te.Tyler(), 0)
    assert abs(alarms(anmf, fit, scatter, nu, 0.01, 50) - 1) < 1 / 3


@pytest.mark.parametrize(
    ("family", "nu"),
    [(STUDENT, 5.0), (te.Huber(), GAUSSIAN), (te.Tyler(), GAUSSIAN), (te.Tyler(), 3.0)],
    ids=repr,
)
@pytest.mark.parametrize("name", ["amf", "rx"])
def test_the_other_detectors_allow_for_the_family(name, family, nu):
    scatter = spd(6, dtype=C128)
    fit = te.fit_elliptical(vectors(300, 60, 6, dtype=C128, nu=nu, scatter=scatter), family)
    assert 0.5 < alarms(DETECTORS[name], fit, scatter, nu, 0.02, draws=512) < 1.5


@pytest.mark.parametrize(
    "options",
    [{"shrinkage": 0.3}, {"shrinkage": "auto"}, {"structure": te.structures.Persymmetric()}],
    ids=str,
)
@pytest.mark.parametrize("n", [7, 16])
def test_simulation_calibrates_shrinkage_and_structure(n, options):
    scatter = correlated(8, C128)
    X, state = vectors(60, n, 8, dtype=C128, scatter=scatter), torch.get_rng_state()
    fit = te.fit_elliptical(X, te.Tyler(), 0, **options)
    assert anmf(X[:, 0], X[0, 0], fit, draws=256).p_value.min() >= 1 / 257
    assert torch.equal(torch.get_rng_state(), state)
    assert 0.4 < alarms(anmf, fit, scatter, 5.0, 0.05, draws=2048) < 1.6


def test_forgetting_weights_are_simulated_as_they_are():
    scatter = correlated(8, C128)
    X = vectors(600, 24, 8, dtype=C128, nu=GAUSSIAN, scatter=scatter)
    fit = te.fit_elliptical(X, location=0, sample_weight=0.85 ** torch.arange(24))
    assert 0.7 < alarms(amf, fit, scatter, GAUSSIAN, 0.02, 30, draws=2048) < 1.3
    found = pickle.loads(pickle.dumps(rx(X[:, 0], fit, draws=256)))
    assert found.p_value.shape == (600,)


def test_shrunk_windows_are_calibrated_and_changed_samples_are_noticed():
    image = vectors(14, 14, 6, dtype=C128, scatter=correlated(6, C128))
    fit = te.fit_windows(image, 5, te.Tyler(), 0, guard=3, shrinkage=0.3)
    assert 0.1 < (anmf(image, torch.ones(6), fit, draws=256).p_value < 0.2).double().mean() < 0.3
    fit = te.fit_elliptical(image[0], shrinkage=0.3)
    image += 1
    with pytest.raises(te.InputError, match="changed in place"):
        _ = rx(image[1], fit).p_value


def test_a_guard_ring_uncovers_an_extended_target():
    image = vectors(24, 24, 4, dtype=C128, nu=GAUSSIAN)
    image[10:14, 10:14] += 30 * torch.randn(4, dtype=C128)
    plain, guarded = (te.fit_windows(image, 11, location=0, guard=x) for x in (None, 7))
    assert guarded.mahalanobis[10:14, 10:14].min() > 30 * plain.mahalanobis[10:14, 10:14].max()
    found = rx(image, guarded)
    assert_close(found.statistic, guarded.mahalanobis, 1e-9)
    assert found.p_value[10:14, 10:14].max() < 1e-20
    with pytest.raises(te.InputError, match="guard"):
        _ = rx(image, plain).p_value


@pytest.mark.parametrize("family", [te.Tyler(), te.StudentT(), "compound"], ids=repr)
@pytest.mark.parametrize("pixel", [(4, 5), (0, 1), (8, 9)])
def test_guarded_windows_are_fits_of_the_ring(pixel, family):
    image, (row, column) = vectors(9, 10, 2), pixel
    fit = te.fit_windows(image, (7, 5), family, guard=(3, 1))
    top, left = min(max(row - 3, 0), 2), min(max(column - 2, 0), 5)
    places = [(i, j) for j in range(left, left + 5) for i in range(top, top + 7)]
    ring = torch.stack([image[i, j] for i, j in places if abs(i - row) > 1 or j != column])
    own = (
        te.fit_compound_gaussian(ring) if family == "compound" else te.fit_elliptical(ring, family)
    )
    assert_close(fit.scatter[pixel], own.scatter, 1e-5)
    expected = forms(image[pixel][None], own.location, own.scaled_scatter())[0]
    assert_close(fit.mahalanobis[pixel], expected, 1e-5)


def test_lost_problems_and_bad_input():
    X = vectors(2, 20, 3)
    X[0, 0] = torch.nan
    fit = te.fit_elliptical(X, te.Tyler(), on_failure="mask")
    assert anmf(X[:, 0], X[1, 1], fit, draws=128).p_value.isnan().tolist() == [True, False]
    for arguments, message in [
        ((X[1, 0], torch.zeros(3), fit), "steering is zero"),
        ((X[1, 0, :2], X[1, 0], fit), r"\(\.\.\., 3\)"),
        ((X[1, :5], X[1, 0], fit), "do not broadcast"),
        ((X[1, 0], X[1, 0], te.fit_center(spd(5, 3))), "one of vectors"),
    ]:
        with pytest.raises(te.InputError, match=message):
            anmf(*arguments)
    with pytest.raises(te.InputError, match="gaps"):
        _ = rx(X[1, 0], te.fit_elliptical(X[0], nan_policy="omit")).p_value
