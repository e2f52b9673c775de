"""Seeded random inputs: each call returns a verified answer, or one of our errors."""

import random

import pytest
import torch
from support import C64, C128, F32, F64, double, field, forms, matrices, spd, trace, vectors

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")


def seeds(usual, most):
    more = [pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(usual, most)]
    return pytest.mark.parametrize("seed", [*range(usual), *more])


def draw(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    dtype, p = pick([F32, F64, C64, C128]), pick([1, 2, 3, 5, 9])
    wide = torch.promote_types(dtype, F64)
    scatter = spd(p, dtype=wide, condition=pick([1, 1e2, 1e4, 1e9])) * pick([1e-26, 1, 1e12])
    return pick, dtype, p, scatter, pick([1, 2, p, p + 1, p + 2, 2 * p + 3, 40])


def damaged(x, pick):
    damage = pick(["none"] * 4 + ["repeat", "zero", "huge", "tiny", "nan"])
    if damage == "repeat":
        x[:, : x.shape[1] // 2] = x[:, -1:]
    elif damage != "none":
        x[0, 0] *= {"zero": 0, "huge": 1e8, "tiny": 1e-8, "nan": torch.nan}[damage]
    return x


def assert_balanced(scatter, balance, method):
    """The estimating equation holds, as far as the result's own rounding lets one tell."""
    scale = scatter.diagonal(0, -2, -1).real.double().rsqrt()
    unit = double(scatter) * scale[:, None] * scale
    condition = torch.linalg.cond(unit)
    error = ((balance * scale[:, None] * scale) - unit).abs().max()
    rounding = 30 * torch.finfo(scatter.dtype).eps * condition
    assert error < rounding + (1e-6 if method == "auto" and scatter.real.dtype == F64 else 1e-3)


@seeds(60, 150)
def test_fit_wishart(seed):
    pick, dtype, p, center, count = draw(seed)
    n, method = pick([1, p, 3 * p + 1]), pick(["auto"] * 4 + ["cg", "adam"])
    S = matrices(2, count, p, n=n, dtype=center.dtype, nu=pick([1.0, 30.0]), center=center)
    S = damaged(S, pick).to(dtype)
    family = pick(
        [te.Gaussian(), te.StudentT(2), te.StudentT(), te.Kotz(3, 0.5, 1), te.Weibull(2, 1)]
    )
    given = pick([n, n, None])
    fit = te.fit_wishart(S, given, family, method=method, max_iter=400, on_failure="mask")
    for i in fit.converged.nonzero().flatten().tolist():
        own = fit.family.map(lambda x, i=i: x[i] if isinstance(x, torch.Tensor) else x)
        n = fit.n[i].double()
        q = field(S) * trace(torch.linalg.solve(double(fit.center[i]), double(S[i])))
        weights = own.weight(q, field(S) * n * p)[:, None, None]
        assert_balanced(fit.center[i], (weights * double(S[i])).mean(0) / n, method)
    if not fit.converged.all():
        with pytest.raises(te.EllipError):
            te.fit_wishart(S, given, family, method=method, max_iter=400)


@seeds(100, 200)
def test_fits_of_vectors(seed):
    pick, dtype, p, scatter, count = draw(seed)
    X = vectors(2, count, p, dtype=scatter.dtype, nu=pick([1.0, 30.0]), scatter=scatter)
    X = damaged(X, pick).to(dtype)
    family = pick([te.Gaussian(), te.StudentT(2), te.StudentT(), te.Tyler(), te.Huber(), None])
    options = {"max_iter": 400, "on_failure": "mask"}
    if family is None:
        fit = te.fit_compound_gaussian(X, **options)
    else:
        fit = te.fit_elliptical(X, family, pick(["joint", "mean", 0]), **options)
    for i in fit.converged.nonzero().flatten().tolist():
        location, weights = double(fit.location[i]), fit.weights[i].double()
        assert location.isfinite().all() and fit.scatter[i].isfinite().all()
        t = forms(double(X[i]), location, double(fit.scatter[i]))
        if t[weights > 0].min() < 1e-4 * t.median():
            continue  # The rounded location cannot show how near that sample it lies.
        centred = double(X[i]) - location
        balance = (centred.T * weights) @ centred.conj() / (weights > 0).sum()
        if not fit.family.fixes_scale:
            balance = balance * trace(fit.scatter[i]) / trace(balance)
        assert_balanced(fit.scatter[i], balance, "auto")
