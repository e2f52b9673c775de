"""The special functions, a product's tile and the screen, against independent answers."""

import ctypes

import mpmath
import numba
import numpy as np
import pytest
import torch
from support import C64, C128, F32, F64, spd

from torch_ellip.kernels import fits, records
from torch_ellip.kernels.compiled import memory, special
from torch_ellip.kernels.compiled.memory import gather_double, scatter_double, tile_product, work_at
from torch_ellip.kernels.registers import Registers
from torch_ellip.linalg.threads import team

pytestmark = pytest.mark.host


@numba.njit
def evaluate(x, out):
    for i in range(0, len(x), 8):
        lanes = gather_double(x[i:].ctypes.data, 8, 7)
        first, second = special.polygamma_remainders(lanes)
        results = special.log(lanes), special.log1p(lanes), special.exp(lanes), first, second
        for row in range(5):
            scatter_double(out[row, i:].ctypes.data, 8, 7, results[row])


def in_lanes(x):
    out = np.empty((5, len(x)))
    evaluate(np.asarray(x, float), out)
    return out


def exactly(function, x):
    with mpmath.workdps(60):
        return np.array([float(function(mpmath.mpf(value))) for value in x])


def test_special_functions():
    wide = np.concatenate([np.logspace(-300, 300, 64), np.linspace(0.5, 2, 64)])
    np.testing.assert_allclose(in_lanes(wide)[0], exactly(mpmath.log, wide), 5e-16)
    np.testing.assert_allclose(in_lanes(wide)[1], exactly(mpmath.log1p, wide), 1e-15)
    powers = np.linspace(-700, 700, 256)
    np.testing.assert_allclose(in_lanes(powers)[2], exactly(mpmath.exp, powers), 5e-16)
    x = np.logspace(-6, 12, 64)
    first = exactly(lambda x: mpmath.digamma(x) - mpmath.log(x), x)
    second = exactly(lambda x: mpmath.psi(1, x) - 1 / x, x)
    np.testing.assert_allclose(in_lanes(x)[3:], [first, second], 5e-12)


def test_special_functions_fail_loudly():
    out = in_lanes([0, -1, np.inf, np.nan, 1000, -1000, -np.inf, 1])
    assert np.isnan(out[0, :4]).all()
    np.testing.assert_array_equal(out[2, 2:7], [np.inf, np.nan, np.inf, 0, 0])


def screened(x):
    return fits.screen(x.numpy(), 1e-5 if x.real.dtype == F64 else 1e-4, team()).tolist()


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("p", [2, 3, 5, 8, 24, 25, 48, 49, 67, 130])
@pytest.mark.parametrize("kind", [F32, F64, C64, C128])
def test_the_screen_goes_by_the_least_eigenvalue_in_any_units(p, kind):
    wide = torch.promote_types(kind, F64)
    basis = torch.linalg.qr(torch.randn(19, p, p, dtype=wide)).Q
    values = torch.ones(19, p, dtype=F64)
    values[:, 0] = torch.tensor([-0.3, 0, 0.3] * 7)[:19]
    values[1::6, : p - 1] = 0
    units = torch.logspace(-12, 3, p, dtype=F64)
    x = (basis * values[:, None]) @ basis.mH * units * units[:, None]
    assert screened(x.to(kind)) == (values[:, 0] >= 0).tolist()


@pytest.mark.parametrize("p", [3, 9, 60])
def test_the_screen_finds_a_fault_in_any_entry(p, dtype):
    places = [(0, 0), (p - 1, p - 1), (0, p - 1), (p - 1, 0), (p - 2, p - 1), (1, 0)]
    for i, j in places:
        x = spd(5, p, dtype=dtype)
        x[0, i, j], x[1, i, j] = torch.nan, torch.inf
        x[2, i, j] += 0.01j if dtype.is_complex else -2 if i == j else 0.01
        x[3] = 0
        x[4, i], x[4, :, i] = 0, 0
        assert screened(x) == [False] * 4 + [True]


@pytest.mark.parametrize("layout", [(64, 32), (32, 16), (16, 16), (16, 32)], ids=str)
def test_a_tile_cut_for_any_processor(layout, monkeypatch):
    monkeypatch.setattr(memory, "registers", lambda: Registers(*layout))

    @numba.njit
    def multiply(address, sign):
        work = work_at(address)
        tile_product(work.sum, work.factor, work.whitener, 5, sign)

    # torch aligns its memory as lanes need.
    grids, work = torch.randn(3, 4, 5, 8, dtype=F64), records.Work()
    work.sum, work.factor, work.whitener = ((x.data_ptr(), 5, 1) for x in grids)
    product = torch.einsum("ikl,jkl->ijl", *grids[1:])
    for sign, multiple in (0, 1), (1, 2), (-1, 1):
        multiply(ctypes.addressof(work), sign)
        torch.testing.assert_close(grids[0, :, :4], multiple * product)
