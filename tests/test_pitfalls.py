"""Inputs that break other libraries, through every entry that they can reach.

Gradients at ties, second derivatives, float32 draws, autocast and neighbours in a batch are
tested beside the code that they concern.
"""

import pytest
import torch
from entries import CENTRES, DECISIONS, MODELS, SCATTERS, SIGNALS, labels, tensor
from support import STUDENT, assert_close, assert_same_scatter, double, matrices, sym, vectors

import torch_ellip as te
from torch_ellip import sklearn

pytestmark = pytest.mark.usefixtures("both_paths")

M = te.manifolds.PositiveDefinite()
# Layers take what a network gives them, and check only that it is finite.
CHECKED = {k: v for k, v in (CENTRES | DECISIONS).items() if k not in ("WishartPool", "ReEig")}
ONE_AT_A_TIME = {
    "logm": te.linalg.logm,
    "invsqrtm": te.linalg.invsqrtm,
    "center": lambda S: te.EllipticalWishart(10, S),
    "scatter": lambda S: te.Elliptical(S[0, 0] * 0, S),
    "log_prob": lambda S: te.EllipticalWishart(10, S[0]).log_prob(S),
    "dist from": lambda S: M.dist(S, S[0]),
    "dist to": lambda S: M.dist(S[0], S),
    "logmap": lambda S: M.logmap(S[0], S),
    "expmap": lambda S: M.expmap(S, S[0]),
    "init": lambda S: te.fit_wishart(S[:1], 10, STUDENT, init=S),
}


def each(table):
    return pytest.mark.parametrize("entry", table.values(), ids=table)


@pytest.mark.parametrize("scale", [1e-10, 1e-26])
def test_volts_and_teslas(scale, single):
    S, X = matrices(20, 4, dtype=single), vectors(40, 4, dtype=single)
    for entry in CENTRES.values():
        assert_close(entry(S * scale) / scale, entry(S), 1e-4)
    for entry in DECISIONS.values():
        assert_close(entry(S * scale), entry(S), 1e-3)
    for table, x in ((SCATTERS, X), (SIGNALS, X.T[None])):
        for entry in table.values():
            assert_close(entry(x * scale**0.5) / scale, entry(x), 1e-4)


REFUSING = {k: v for k, v in (CHECKED | ONE_AT_A_TIME).items() if k != "sqrtm"}


# To a model, zeros stand for no data.
@pytest.mark.parametrize(
    ("entry", "factor"),
    [
        pytest.param(entry, factor, id=f"{name}-{factor}")
        for name, entry in REFUSING.items()
        for factor in (-1e-10, 0)
        if factor or name not in MODELS
    ],
)
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_tiny_negative_and_zero_matrices_are_refused(entry, factor, scale, dtype):
    S = matrices(20, 5, dtype=dtype)
    S[3] = factor * torch.eye(5)
    with pytest.raises(te.InputError, match=r"\[3\].* not positive"):
        entry(S * scale)
    assert not M.check_point_on_manifold(S[3])


@each(CHECKED | {k: ONE_AT_A_TIME[k] for k in ("logm", "center", "log_prob", "init")})
@pytest.mark.parametrize("scale", [1e12, 1e-20])
@pytest.mark.parametrize("p", [3, 9])
def test_asymmetry_is_refused_at_any_scale(entry, scale, p, dtype):
    S = matrices(20, p, dtype=dtype)
    S[3, 0, 2] += 0.1 * S[3].abs().max()
    with pytest.raises(te.InputError, match=r"\[3\] is not symmetric"):
        entry(S * scale)


@each(
    CENTRES
    | DECISIONS
    | ONE_AT_A_TIME
    | {"batch norm": lambda S: te.nn.WishartBatchNorm(5, dtype=S.dtype)(S)}
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_matrix_that_is_not_finite_is_named(entry, value, dtype):
    S = matrices(20, 5, dtype=dtype)
    S[3, 1, 2] = S[3, 2, 1] = value
    with pytest.raises(te.InputError, match=r"\[3\] holds NaN or infinity"):
        entry(S)


@each(SCATTERS)
def test_a_row_that_is_not_finite_is_named(entry, dtype):
    X = vectors(20, 3, dtype=dtype)
    X[7, 1] = torch.nan
    with pytest.raises(te.InputError, match=r"X\[7\] holds NaN"):
        entry(X)


MIXINGS = {
    "average reference": (lambda: torch.eye(8) - 1 / 8, 7),
    "ICA": (lambda: torch.randn(8, 6) @ torch.randn(6, 8), 6),
    "dead channel": (lambda: torch.diag(torch.arange(8.0) != 2).float(), 7),
}


@pytest.mark.parametrize(("mixing", "rank"), MIXINGS.values(), ids=MIXINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_dependent_channels(mixing, rank, dtype):
    torch.set_default_dtype(torch.float64)
    try:
        a = double(mixing().to(torch.promote_types(dtype, torch.float64)))
    finally:
        torch.set_default_dtype(torch.float32)
    signals = (a @ vectors(20, 60, 8, dtype=a.dtype).mT).to(dtype)
    S = sym(signals @ signals.mH)
    for name in ("fit_wishart", "Gaussian", "cg", "adam", "unknowns"):
        with pytest.raises(te.InputError, match=f"rank {rank} of 8.*Drop"):
            CENTRES[name](S)
    for name in SCATTERS.keys() - {"EllipticalCovariance"}:
        with pytest.raises(te.InputError, match=f"rank {rank} of 8.*Drop"):
            SCATTERS[name](signals[0].T)

    kept = sklearn.WishartDiscriminantAnalysis().fit(S, labels(S)).channels_.tolist()
    assert len(kept) == rank
    for name in ("discriminant", "mixture"):
        assert_close(DECISIONS[name](S), DECISIONS[name](S[:, kept][:, :, kept]), 1e-6)
    table = SCATTERS["EllipticalCovariance"]
    assert_close(table(signals[0].T)[kept][:, kept], table(signals[0, kept].T), 1e-4)
    for name in ("Covariances", "compound"):
        found = SIGNALS[name](signals)[:, kept][:, :, kept]
        assert_close(found, SIGNALS[name](signals[:, kept]), 1e-4)


def test_trials_of_five_samples_in_eight_channels(single):
    centers = [torch.diag(torch.linspace(*ends, 8)).to(single) for ends in ((1, 9), (9, 1))]
    S = torch.stack([matrices(40, 8, n=5, dtype=single, center=x) for x in centers], 1).flatten(
        0, 1
    )
    for method in ("auto", "cg", "adam"):
        fit = te.fit_wishart(S, 5, STUDENT, method=method)
        assert_close(fit.center, (fit.weights[:, None, None] * S).mean(0) / 5, 1e-4)
    model = sklearn.WishartDiscriminantAnalysis().fit(S[:40], labels(S[:40]))
    assert model.score(S[40:], labels(S[40:])) > 0.9
    clusters = sklearn.WishartMixture(2, random_state=0).fit_predict(S)
    assert abs((clusters == labels(S)).mean() - 0.5) > 0.4


def test_samples_with_no_direction_leave_tylers_fit_unchanged(dtype):
    X, known = vectors(20, 3, dtype=dtype), torch.randn(3, dtype=dtype)
    for location, extra in ((0, 0 * known), (known, known), ("mean", X.mean(0))):
        padded = torch.cat([X, extra[None]]).requires_grad_()
        fit = te.fit_elliptical(padded, te.Tyler(), location)
        assert_same_scatter(fit.scatter, te.fit_elliptical(X, te.Tyler(), location).scatter, 1e-8)
        assert fit.weights[-1] == 0
        assert torch.autograd.grad(fit.scatter.abs().sum(), padded)[0].isfinite().all()
    joint = te.fit_elliptical(X, te.Tyler())
    padded = torch.cat([X, joint.location[None]])
    assert_same_scatter(te.fit_elliptical(padded, te.Tyler()).scatter, joint.scatter, 1e-7)
    centred = sklearn.Covariances(te.Tyler(), assume_centered=True)
    padded = torch.cat([X, 0 * X[:1]])
    assert_close(tensor(centred.transform(padded.T[None])), centred.transform(X.T[None]), 1e-8)
