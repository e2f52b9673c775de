"""Arrays as people hold them give the answer of a clean tensor."""

import numpy as np
import pandas as pd
import pytest
import torch
from entries import CENTRES, DECISIONS, SCATTERS, SIGNALS, tensor, windows
from support import (
    F64,
    STUDENT,
    array,
    assert_close,
    assert_same_scatter,
    double,
    matrices,
    spd,
    sym,
    vectors,
)

import torch_ellip as te

pytestmark = pytest.mark.host


def read_only(x, _):
    x = x.copy()
    x.flags.writeable = False
    return x


def mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


FORMS = {
    "read-only": read_only,
    "memory map": mapped,
    "Fortran": lambda x, _: np.asfortranarray(x),
    "reversed": lambda x, _: x[::-1].copy()[::-1],
    "big-endian": lambda x, _: x.astype(x.dtype.newbyteorder(">")),
    "list": lambda x, _: x.tolist(),
    "list of arrays": lambda x, _: list(x),
    "list of tensors": lambda x, _: list(tensor(x)),
    "conjugate view": lambda x, _: tensor(x.conj()).conj(),
    "strided": lambda x, _: tensor(x).repeat_interleave(2, -1)[..., ::2],
}
GROUPS = [
    (CENTRES | DECISIONS, lambda dtype: matrices(20, 3, dtype=dtype)),
    (SCATTERS, lambda dtype: vectors(30, 3, dtype=dtype)),
    (SIGNALS, lambda dtype: vectors(2, 30, 3, dtype=dtype).mT),
    ({"fit_windows": windows}, lambda dtype: vectors(6, 6, 2, dtype=dtype)),
]
each_entry = pytest.mark.parametrize(
    ("entry", "make"),
    [pytest.param(entry, make, id=name) for table, make in GROUPS for name, entry in table.items()],
)


def each(table):
    return pytest.mark.parametrize("entry", table.values(), ids=table)


@each_entry
def test_layouts_and_containers(entry, make, dtype, tmp_path):
    clean = array(make(dtype)).copy()
    expected, before = entry(tensor(clean)), clean.copy()
    for form in FORMS.values():
        assert_close(entry(form(clean, tmp_path)), expected, 1e-7)
    assert np.array_equal(clean, before)


@each_entry
@pytest.mark.parametrize("kind", ["int16", "uint16", "float16", "bfloat16"])
def test_integers_and_half_precision(entry, make, kind):
    x = make(F64)
    is_matrix = x.shape[-1] == x.shape[-2]
    if kind == "uint16":
        x = x.abs() + 3 * torch.diag_embed(x.diagonal(0, -2, -1)) if is_matrix else x - x.min()
    x = x / x.abs().max() * (30_000 if kind != "uint16" else 65_000)
    stored = x.bfloat16() if kind == "bfloat16" else array(x).astype(kind)
    exact = stored.double() if kind == "bfloat16" else stored.astype(float)
    assert_close(entry(stored), entry(exact), 1e-9 if "int" in kind else 1e-3)


@each(SCATTERS)
def test_data_frames_and_large_offsets(entry):
    X = (vectors(30, 3) * 2**16).round() / 2**16
    frame = pd.DataFrame(array(X), columns=list("abc"))
    assert_close(entry(frame), entry(X), 1e-12)
    assert_close(entry(frame.astype("Float64")), entry(X), 1e-12)
    assert_close(entry(X + 1e10), entry(X), 1e-5)


def test_expanded_views(dtype):
    S, X = matrices(9, 3, dtype=dtype), vectors(9, 3, dtype=dtype)
    for fit, x in ((CENTRES["fit_wishart"], S), (SCATTERS["Huber"], X)):
        for expanded in (x.expand(2, 3, *x.shape), np.broadcast_to(array(x), (2, 3, *x.shape))):
            assert_close(fit(expanded)[1, 2], fit(x), 1e-12)


@each(CENTRES | DECISIONS)
def test_asymmetry_by_rounding(entry, single):
    a, S = torch.randn(3, 3, dtype=single) + 3 * torch.eye(3), matrices(20, 3, dtype=single)
    S = a @ S @ a.mH
    assert not torch.equal(S, S.mH)
    assert_close(entry(S), entry(sym(S)), 1e-3)
    assert_close(entry(double(S)), entry(sym(double(S))), 1e-5)


@pytest.mark.parametrize("name", ["fit_wishart", "cg", "adam", "unknowns", "frechet_mean"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, F64])
def test_matrices_whose_channels_differ_by_1e8(name, dtype):
    S, units = matrices(20, 4, dtype=dtype), torch.tensor([1e-5, 1e-5, 1e-13, 1e-13], dtype=F64)
    grid = units[:, None] * units
    assert_close(CENTRES[name]((S * grid).to(dtype)) / grid, CENTRES[name](S), 1e-4)
    for entry in DECISIONS.values():
        assert_close(entry((S * grid).to(dtype)), entry(S), 1e-3)


@each(SCATTERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, F64])
def test_rows_whose_channels_differ_by_1e8(entry, dtype):
    X, units = vectors(40, 4, dtype=dtype), torch.tensor([1e-5, 1e-5, 1e-13, 1e-13], dtype=F64)
    assert_close(tensor(entry((X * units).to(dtype))) / units / units[:, None], entry(X), 1e-4)


@pytest.mark.parametrize(
    ("kind", "condition"), [(F64, 1e12), (torch.complex128, 1e12), (torch.float32, 1e6)]
)
@pytest.mark.parametrize("p", [3, 8])
def test_ill_conditioned_data(kind, condition, p):
    """The answer is the well-conditioned one, moved by the same congruence, up to rounding."""
    a, rounding = (
        torch.linalg.cholesky(spd(p, dtype=kind, condition=condition)),
        torch.finfo(kind).eps,
    )
    a, wide, tol = double(a), double(a).dtype, 5 * condition * rounding
    S, X = (
        matrices(30, p, n=10, dtype=wide, center=torch.eye(p, dtype=wide)),
        vectors(60, p, dtype=wide),
    )
    for name in ("fit_wishart", "cg", "adam"):
        entry = CENTRES[name]
        assert_same_scatter(entry(sym(a @ S @ a.mH).to(kind)), a @ entry(S) @ a.mH, tol)
    for entry in SCATTERS.values():
        assert_same_scatter(tensor(entry((X @ a.T).to(kind))), a @ tensor(entry(X)) @ a.mH, tol)


@each_entry
def test_one_channel(entry, make, dtype):
    x = make(dtype)
    x = x[..., :1, :1] if x.shape[-1] == x.shape[-2] else x[:, :1] if len(x) == 2 else x[..., :1]
    assert np.isfinite(array(entry(x))).all()


@pytest.mark.parametrize("method", ["auto", "cg", "adam"])
def test_one_matrix_and_an_empty_batch(method, dtype):
    S, X = matrices(1, 3, dtype=dtype), vectors(0, 2, 9, 3, dtype=dtype)
    assert_same_scatter(te.fit_wishart(S, 10, STUDENT, method=method).center, S[0] / 10, 1e-6)
    assert te.fit_wishart(S[None][:0], None, te.StudentT(), method=method).center.shape == (0, 3, 3)
    assert te.fit_elliptical(X, STUDENT, method=method).weights.shape == (0, 2, 9)
    assert te.fit_compound_gaussian(X, method=method).textures.shape == (0, 2, 9)
    assert te.linalg.logm(S[:0]).shape == (0, 3, 3)
    assert te.manifolds.PositiveDefinite().dist(S[:0], S).shape == (0,)


def test_pandas_missing_values_are_nan():
    X = array(vectors(30, 3))
    frame = pd.DataFrame(X).astype("Float64")
    frame.iloc[4, 1], X[4, 1], weights = pd.NA, np.nan, np.arange(30) != 4
    for given in (frame, frame.to_numpy(), frame.to_numpy().tolist()):
        for options in ({"sample_weight": weights}, {"nan_policy": "omit"}):
            expected = te.fit_elliptical(X, **options).scatter
            assert_close(te.fit_elliptical(given, **options).scatter, expected, 1e-12)
    with pytest.raises(te.InputError, match=r"X\[4\] holds NaN"):
        te.fit_elliptical(frame)
