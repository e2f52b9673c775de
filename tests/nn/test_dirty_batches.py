"""Layers on dead channels, mixed units and settings out of range."""

import pytest
import torch
from support import F32, F64, assert_close, sample_covariances

import torch_ellip as te
from torch_ellip import nn

pytestmark = pytest.mark.host


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, F32])
def test_singular_matrices_with_rounding_of_any_precision(trials, kind):
    x = torch.tensor(sample_covariances(trials[:32] - trials[:32].mean(1, keepdims=True)))
    found = nn.WishartPool()(x.to(kind).float())
    assert_close(found, nn.WishartPool()(x), 0.05)
    assert nn.WishartBatchNorm(6)(x.to(kind)).isfinite().all()


@pytest.mark.parametrize(
    "build", [lambda: nn.SPDNet([6, 4], 2), lambda: nn.WishartDiscriminant(6, 2)]
)
def test_networks_ignore_each_channels_unit_and_survive_a_nan(trials, build):
    x, units = torch.tensor(sample_covariances(trials), dtype=F32), torch.tensor([1, 1e-8] * 3)
    outputs = []
    for data in (x, x * units * units[:, None]):
        torch.manual_seed(0)
        outputs.append(build()(data))
    assert_close(*outputs, 1e-3)
    head = nn.WishartDiscriminant(6, 2)
    head(x * torch.nan)
    assert head(x).isfinite().all()


def test_learned_settings_that_step_out_of_range_come_back(trials):
    nu, amount = (torch.nn.Parameter(torch.tensor(x, dtype=F64)) for x in (3.0, 0.1))
    x, layer = torch.tensor(trials[:2]), nn.Covariance(te.StudentT(nu), amount)
    expected = layer(x)
    nu.data.neg_(), amount.data.neg_()
    assert_close(layer(x), expected, 1e-9)
    layer(x).square().sum().backward()
    assert nu.grad != 0 and amount.grad != 0


def test_a_quiet_first_batch_does_not_fix_a_channels_unit(trials):
    x, quiet = torch.tensor(sample_covariances(trials), dtype=F32), torch.tensor([1, 1e-6] * 3)
    outputs = []
    for first in (x, x * quiet * quiet[:, None]):
        torch.manual_seed(0)
        head = nn.WishartDiscriminant(6, 2)
        head(first)
        head(x)  # One batch against one could be the bad one.
        outputs.append(head(x))
    assert_close(*outputs, 1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1e10])
def test_a_network_in_half_precision_keeps_the_datas_units(trials, unit):
    x, outputs = torch.tensor(sample_covariances(trials), dtype=F32), []
    for data in (x, unit * x):
        torch.manual_seed(0)
        outputs.append(nn.SPDNet([6, 4], 2).half()(data).float())
    assert_close(*outputs, 1e-2)
