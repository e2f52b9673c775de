"""Fits and layers across processes."""

import subprocess
import sys

import pytest
from support import ROOT, free_port


@pytest.mark.host
def test_two_processes_under_torchrun(pytestconfig):
    port = free_port()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", ROOT / "tests" / "ranks.py"]
    command += ["--exhaustive"] * pytestconfig.getoption("exhaustive")
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
