"""Send the fused formulas down one of their two paths."""

import contextlib

import pytest

from torch_ellip.kernels import program
from torch_ellip.linalg.fusion import calls


@contextlib.contextmanager
def all_in_torch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "_is_unobserved", lambda x: False)
        yield


@contextlib.contextmanager
def all_in_kernels():
    """Fail if the torch code takes any matrix: a comparison would then be of torch with itself."""

    def refuse(*arguments):
        pytest.fail("A kernel declined.")

    plan = calls._Function.plan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program.Launch, "beats_torch", lambda self: True)
        patch.setattr(calls._Function, "plan", lambda self, x: plan(self._replace(plans={}), x))
        patch.setattr(calls._Function, "in_torch", refuse)
        patch.setattr(calls._Function, "completed", refuse)
        yield
