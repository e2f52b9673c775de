"""Every test is seeded, and runs on CUDA too where there is one."""

import contextlib
import gc
import os

import numpy as np
import pytest
import torch
from pairs import pairwise
from support import LABELS

from torch_ellip.fitting import compiled
from torch_ellip.linalg.fusion import calls

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has a core. The tests of threading set their own count.
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run whole grids of parameters, and the tests that compile for minutes",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        items[:] = pairwise([item for item in items if not item.get_closest_marker("exhaustive")])


def pytest_collection_finish():
    # The collector would otherwise walk torch, and thousands of tests, again and again.
    gc.freeze()


@pytest.fixture(autouse=True, params=DEVICES)
def device(request):
    torch.manual_seed(0)
    # torch.compile turns this off for the whole process.
    torch.distributions.Distribution.set_default_validate_args(True)
    if request.param == "cuda" and request.node.get_closest_marker("host"):
        pytest.skip("concerns NumPy arrays, processes or files, so has nothing to run on CUDA")
    with torch.device("cuda") if request.param == "cuda" else contextlib.nullcontext():
        yield torch.device(request.param)


@pytest.fixture(params=[torch.float64, torch.complex128], ids=["real", "complex"])
def dtype(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.complex64], ids=["real32", "complex64"])
def single(request):
    return request.param


@pytest.fixture(params=["kernels", "torch"])
def both_paths(request, device, monkeypatch):
    """Run once as users do, and once with the torch code alone."""
    if request.param == "torch":
        if device.type != "cpu":
            pytest.skip("only the CPU has two paths")
        monkeypatch.setattr(compiled, "applies", lambda batch: False)
        monkeypatch.setattr(calls, "_is_unobserved", lambda x: False)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def trials():
    """Signals of the two classes in ``LABELS``, which differ in the power of one channel."""
    signals = np.random.default_rng(0).standard_normal((len(LABELS), 6, 100))
    signals[LABELS == 1, 1] *= 1.6
    return signals
