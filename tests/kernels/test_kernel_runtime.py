"""The compiler and the threads must not get in a program's way."""

import multiprocessing
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import STUDENT, assert_close, matrices, vectors

import torch_ellip as te
from torch_ellip.kernels import plan
from torch_ellip.linalg import threads

pytestmark = pytest.mark.host
linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, or sends signals")


def center(S):
    return te.fit_wishart(S, 10, STUDENT).center


def run(script, **environment):
    command = [sys.executable, *script]
    options = {"capture_output": True, "text": True, "timeout": 400}
    result = subprocess.run(command, env=os.environ | environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("openmp", [True, False])
def test_any_number_of_threads(openmp, monkeypatch, two_threads):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_entry", lambda: None)
    many, large = matrices(50, 100, 8), matrices(9000, 8)
    expected = center(many), center(large)
    for count in (1, 3, 7):
        torch.set_num_threads(count)
        assert_close(center(many), expected[0], 1e-12)
        assert_close(center(large), expected[1], 1e-12)


def test_python_threads_at_once(two_threads):
    sets = [matrices(40, 60, 6) for _ in range(4)] * 20
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(center, sets))
    assert all(torch.equal(ours, center(S)) for ours, S in zip(found, sets))


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*worker processes")
def test_forked_workers_after_the_threads_have_run(two_threads):
    sets = matrices(4, 50, 100, 4)
    expected = center(sets)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(sets, None, collate_fn=center, **options)
    assert_close(torch.stack(list(loader)), expected, 1e-12)
    # This child, unlike a DataLoader's, still asks for two threads.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(center_sum, [sets[0].numpy()]).get(120) == center_sum(sets[0])


def center_sum(S):
    return center(S).numpy().sum()


INTERRUPTS = """
import os, random, signal, threading, torch, torch_ellip as te
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(2)
x = torch.randn(24, 48, 60, dtype=torch.float64)
S, X = x @ x.mT, torch.randn(4000, 50, 4)
large = torch.eye(170).expand(2, -1, -1)
calls = [lambda: te.linalg.logm(S), lambda: te.linalg.logm(large)]
calls += [lambda: te.fit_elliptical(X, te.Tyler())]
for call in calls:
    call()
    for _ in range(100):
        timer = threading.Timer(random.uniform(0.002, 0.007), os.kill, [os.getpid(), signal.SIGINT])
        try:
            timer.start()
            while not timer.finished.is_set():
                call()
            call()
        except KeyboardInterrupt:
            continue
        raise SystemExit("An interrupt was lost.")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    call()
"""


@linux
def test_no_interrupt_is_lost():
    run(["-c", INTERRUPTS])


@pytest.mark.parametrize("shape", [(400, 200, 4), (1, 80_000, 4)])
def test_a_long_fit_returns_to_python_often_and_can_stop_there(shape, monkeypatch, two_threads):
    X, calls, run_on_team = vectors(*shape), [], threads._run_on_team
    expected = te.fit_elliptical(X, STUDENT).scatter

    def interrupted(*arguments):
        calls.append(run_on_team(*arguments))
        if len(calls) == 20:
            raise KeyboardInterrupt

    monkeypatch.setattr("torch_ellip.kernels.launch._plans", {})
    monkeypatch.setattr(plan, "_CALL", 50_000)
    monkeypatch.setattr(threads, "_run_on_team", interrupted)
    with pytest.raises(KeyboardInterrupt):
        te.fit_elliptical(X, STUDENT)
    # Half-made sums must not reach the next fit.
    assert_close(te.fit_elliptical(X, STUDENT).scatter, expected, 1e-12)


def test_fits_work_with_numba_turned_off():
    script = "import torch_ellip as te; print(te.fit_wishart([[[1, 0], [0, 1]]], 4).center.sum())"
    assert "0.5" in run(["-c", script], NUMBA_DISABLE_JIT="1")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
@pytest.mark.exhaustive
def test_the_kernels_compiled_without_avx512(tmp_path):
    """Any x86 processor runs this code, which has neither wide vectors nor fused products."""
    files = [
        Path(__file__).with_name(f"test_kernel_{name}.py") for name in ("fits", "linalg", "parts")
    ]
    script = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--exhaustive", *files]
    run(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="", NUMBA_CACHE_DIR=str(tmp_path))
