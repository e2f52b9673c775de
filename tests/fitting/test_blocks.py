"""Data in blocks, and under a memory cap."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import STUDENT, array, assert_close, matrices, vectors

import torch_ellip as te
from torch_ellip.fitting.samples import base as samples

FITS = {
    "wishart": (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, **o).center),
    "cg": (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, method="cg", **o).center),
    "unknowns": (matrices, lambda S, **o: te.fit_wishart(S, None, te.StudentT(), **o).center),
    "tyler": (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), **o).scatter),
    "mean": (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), "mean", **o).scatter),
    "shrunk": (
        vectors,
        lambda X, **o: te.fit_elliptical(X, STUDENT, shrinkage="auto", **o).scatter,
    ),
    "compound": (vectors, lambda X, **o: te.fit_compound_gaussian(X, **o).textures),
}


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("make", "fit"), FITS.values(), ids=FITS)
@pytest.mark.parametrize("weighted", [False, True])
def test_blocks_change_nothing(make, fit, weighted, dtype, monkeypatch):
    data = make(2, 50, 3, dtype=dtype).requires_grad_()
    weights = torch.arange(50) % 3 if weighted else None
    expected = fit(data, sample_weight=weights)
    monkeypatch.setattr(samples, "_BLOCK", {"cpu": 100, "other": 100})
    found = fit(data, sample_weight=weights)
    assert_close(found, expected, 1e-7)
    assert_close(*(torch.autograd.grad(x.abs().sum(), data)[0] for x in (found, expected)), 1e-5)


def test_data_on_the_host_is_fitted_on_the_device(device, capsys):
    S = matrices(3, 20, 3).cpu()
    fit = te.fit_wishart(S, 10, STUDENT, device=device, progress=True)
    assert fit.center.is_cpu and "3/3" in capsys.readouterr().err
    assert_close(fit.center, te.fit_wishart(S, 10, STUDENT).center, 1e-9)


CAPPED = """
import re, resource, sys
import numpy as np, torch, torch_ellip as te
data = np.load(sys.argv[1], mmap_mode="r")
def fit(x):
    if x.ndim == 3:
        return te.fit_wishart(x, 40, te.StudentT(5)).center
    return te.fit_elliptical(x, te.StudentT(5)).scatter
torch.set_num_threads(1)
expected = fit(np.array(data[:100]))
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + data.nbytes // 4,) * 2)
torch.testing.assert_close(fit(data), expected, rtol=1e-6, atol=1e-6)
"""


@pytest.mark.host
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["matrices", "vectors"])
def test_a_memory_map_four_times_the_memory_cap(kind, tmp_path):
    tile = array(matrices(100, 32, n=40) if kind == "matrices" else vectors(100, 64))
    shape = (2**29 // tile.nbytes * 100, *tile.shape[1:])
    path = tmp_path / "data.npy"
    np.lib.format.open_memmap(path, "w+", tile.dtype, shape).reshape(-1, *tile.shape)[:] = tile
    result = subprocess.run([sys.executable, "-c", CAPPED, path], capture_output=True, text=True)
    path.unlink()
    assert result.returncode == 0, result.stderr
