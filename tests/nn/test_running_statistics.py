"""No one batch spoils a trained network, and a change that lasts is followed."""

import copy
import functools

import pytest
import torch
from support import F32, GAUSSIAN, STUDENT, assert_close, gradcheck, matrices, spd, sym, with_harm
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import torch_ellip as te
from torch_ellip import nn

M = te.manifolds.PositiveDefinite()
BUILD = {"SPDNet": lambda: nn.SPDNet([6, 4], 2), "head": lambda: nn.WishartDiscriminant(6, 2)}


def trials(count):
    """The classes differ only in power, so every error in the running centre shows."""
    labels = torch.arange(count) % 2
    x = matrices(count, 6, n=40, nu=1e12, dtype=F32, center=torch.eye(6)) / 40
    return x * (1 + 0.6 * labels)[:, None, None], labels


def accuracy(model, x, labels):
    return (copy.deepcopy(model).eval()(x).argmax(-1) == labels).float().mean()


@functools.cache
def trained(name, device):
    """On 257 trials in batches of 32, with the accuracy after each epoch."""
    torch.manual_seed(1)
    model, (x, labels), test, scores = BUILD[name](), trials(257), trials(1000), []
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(20):
        for rows in torch.randperm(257).split(32):
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), labels[rows]).backward()
            optimizer.step()
        scores.append(accuracy(model, *test))
    return model, test, torch.stack(scores)


def channel_times(x, factor):
    gains = torch.tensor([1, factor, 1, 1, 1, 1])
    return x * gains * gains[:, None]


CHANGES = {
    "3 times the amplitude": lambda x: 9 * x,
    "a little louder": lambda x: 1.5 * x,
    "huge": lambda x: 1e12 * x,
    "tiny": lambda x: 1e-12 * x,
    "a quiet channel": lambda x: channel_times(x, 1e-3),
    "a loud channel": lambda x: channel_times(x, 1e3),
}
BATCHES = CHANGES | {
    "one class": lambda x: x[::2],
    "a dead channel": lambda x: channel_times(x, 0),
    "a source": lambda x: with_harm(x, "source", 1.0),
    "zeros": torch.zeros_like,
}


def test_a_last_batch_of_one_spoils_no_epoch(device):
    scores = trained("SPDNet", device)[2][5:]
    assert scores.min() > scores.median() - 0.03 > 0.9


@pytest.mark.parametrize("size", [1, 2, 32, 500])
@pytest.mark.parametrize("spoil", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("name", BUILD)
def test_no_single_batch_costs_three_points(name, spoil, size, device):
    model, test, scores = copy.deepcopy(trained(name, device))
    model(spoil(trials(size)[0]))
    assert accuracy(model, *test) > scores[-1] - 0.03


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_lasting_change_is_followed(change, device):
    model, (x, labels), scores = copy.deepcopy(trained("SPDNet", device))
    for _ in range(70):
        model(change(trials(32)[0]))
    assert accuracy(model, change(x), labels) > scores[-1] - 0.03


def test_batches_of_one_alone_still_set_the_centre():
    layer, x = nn.WishartBatchNorm(3), matrices(300, 3, n=30, nu=1e12, dtype=F32)
    for one in torch.cat([100 * x[:20], x]):
        layer(one)
    assert M.dist(layer.running_center, x.mean(0)) < 0.4


def test_the_second_batch_alone_does_not_replace_a_unit():
    layer, x = te.nn.WishartDiscriminant(4, 2), matrices(32, 4).float()
    layer(x)
    units = layer.scale.scales.clone()
    layer(1e-6 * x)
    assert torch.equal(layer.scale.scales, units)
    layer(1e-6 * x)
    torch.testing.assert_close(layer.scale.scales / units, torch.full_like(units, 1e-3))


def test_a_momentum_of_one_takes_each_batch():
    layer, x = nn.WishartBatchNorm(3, momentum=1), matrices(20, 3, dtype=F32)
    layer(x)
    assert_close(layer(1e3 * x), layer.eval()(1e3 * x), 1e-5)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("harm", ["loud", "quiet", "source", "dead"])
@pytest.mark.parametrize("p", [3, 8, 22])
def test_the_default_centre_resists_as_well_as_the_frechet_mean(p, harm, dtype):
    x = matrices(32, p, n=100, nu=1e12, dtype=dtype)
    spoiled = with_harm(x, harm, 3 / 32, 100.0) + 1e-4 * x * (harm == "dead")

    def tracked(batch):
        layer = nn.WishartBatchNorm(p, dtype=dtype)
        layer(batch)
        assert M.dist(layer.running_center, te.fit_center(batch).center) < 0.015 * p**0.5
        return layer.running_center

    allowed = M.dist(M.frechet_mean(x), M.frechet_mean(spoiled))
    for center in (tracked, nn.WishartPool()):
        assert M.dist(center(x), center(spoiled)) < allowed


@pytest.mark.usefixtures("both_paths")
def test_the_gradient_through_several_steps_to_the_centre(dtype):
    x = with_harm(matrices(10, 3, dtype=dtype), "source", size=10.0)
    assert gradcheck(lambda x: nn.WishartBatchNorm(3, dtype=dtype)(sym(x)), x)


@pytest.mark.usefixtures("both_paths")
def test_pooling_agrees_with_fit_center_in_value_and_gradient(dtype):
    x, weights = matrices(4, 9, 5, dtype=dtype).requires_grad_(), torch.rand(4, 9).double()
    weights[:, 0] = 0
    found = te.nn.WishartPool()(x, weights.requires_grad_())
    expected = te.fit_center(x, sample_weight=weights).center
    assert_close(found, expected, 1e-7)
    cotangent = sym(torch.randn_like(found))
    gradients = (torch.autograd.grad(y, (x, weights), cotangent) for y in (found, expected))
    for own, other in zip(*gradients):
        assert_close(own, other, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_several_passes_before_one_backward(reentrant):
    x, gradients = matrices(20, 4).requires_grad_(), []
    for run in (lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=reentrant)):
        layer, x.grad = te.nn.WishartBatchNorm(4, dtype=x.dtype), None
        sum(run(layer, part).square().sum() for part in x.split([8, 1, 1, 10])).backward()
        gradients.append(x.grad)
    assert_close(*gradients, 1e-12)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", [None, STUDENT])
@pytest.mark.parametrize(("size", "factor"), [(1, 1), (1, 1e-3), (16, 1), (16, 1e-3)])
def test_checkpointing_changes_neither_gradient_nor_statistics(size, factor, family, reentrant):
    model = torch.nn.Sequential(nn.WishartBatchNorm(6, family=family), nn.SPDNet([6, 4], 2))
    for _ in range(2):
        model(spd(1, 6, dtype=F32, condition=2))
    other, x = copy.deepcopy(model), channel_times(trials(size)[0], factor).requires_grad_()
    found = []
    for call in (model, functools.partial(checkpoint, other, use_reentrant=reentrant)):
        x.grad = None
        call(x).square().sum().backward()
        found.append(x.grad)
    assert_close(*found, 1e-5)
    for ours, theirs in zip(other.buffers(), model.buffers()):
        assert_close(ours, theirs, 1e-5)


def test_no_momentum_is_a_cumulative_average():
    layer = nn.WishartBatchNorm(3, momentum=None, dispersion=True)
    x = matrices(50, 3, n=30, nu=GAUSSIAN, dtype=F32)
    for sizes in (1.0, 1.1, 1.2, 1.3), (1, 1, 4, 4), (4, 4, 1, 1), (100, 1, 1, 1):
        layer.reset_running_stats()
        for size in sizes:
            layer(size * x)
        assert_close(layer.running_center, sum(sizes) / 4 * te.fit_center(x).center, 0.01)
