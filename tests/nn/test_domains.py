"""Batch normalization by domain, and of the dispersion."""

import copy
import functools
import io

import numpy as np
import pytest
import torch
from support import F32, F64, STUDENT, assert_close, gradcheck, matrices, sym, with_harm
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import torch_ellip as te
from torch_ellip import nn

either_dispersion = pytest.mark.parametrize("dispersion", [False, True])


def recordings(sizes=(12, 20, 9), dtype=F64, **options):
    """Shuffled, with a centre and a unit for each domain."""
    x = torch.cat([matrices(k, 4, dtype=dtype, **options) * 100.0**i for i, k in enumerate(sizes)])
    domains = torch.tensor([70, -3, 5][: len(sizes)]).repeat_interleave(torch.tensor(sizes))
    order = torch.randperm(len(x))
    return x[order], domains[order]


def distances(x):
    return torch.linalg.eigvalsh(x).log().square().mean(-1).sqrt()


@pytest.mark.usefixtures("both_paths")
@either_dispersion
@pytest.mark.parametrize(("family", "near"), [(None, 0.03), (STUDENT, 1e-6)])
def test_each_domain_is_as_in_a_layer_of_its_own(family, near, dispersion, dtype):
    make = functools.partial(nn.WishartBatchNorm, 4, 10, family, dispersion=dispersion, dtype=dtype)
    (x, domains), layer = recordings(dtype=dtype), make()
    trained, evaluated = layer(x, domains), layer.eval()(x, domains)
    for label in domains.unique():
        alone, own = make(), domains == label
        assert_close(trained[own], alone(x[own]), near)
        assert_close(evaluated[own], alone.eval()(x[own]), near)


@pytest.mark.usefixtures("both_paths")
@either_dispersion
def test_gradients(dispersion, dtype):
    x, domains = recordings((8, 9), dtype)
    make = functools.partial(nn.WishartBatchNorm, 4, dispersion=dispersion, dtype=dtype)
    units = x.abs().amax((1, 2), keepdim=True)
    assert gradcheck(lambda x: make()(sym(x) * units, domains), x / units)


@either_dispersion
def test_adapting_sets_those_statistics_and_nothing_else(dispersion, dtype):
    (x, domains), new = recordings(dtype=dtype), matrices(30, 4, dtype=dtype)
    model = nn.SPDNet([4, 3, 2], 2, dispersion=dispersion, dtype=dtype)
    model(x, domains)
    with pytest.raises(te.InputError, match=r"Domain 9 .*adapt"):
        model.eval()(new, 9)
    with pytest.raises(te.InputError, match="pass domains"):
        model(new)
    before, expected = copy.deepcopy(model.state_dict()), model(x, domains)
    assert model.train().adapt(1e-9 * new, 9).training
    for name, value in model.state_dict().items():
        assert torch.equal(value[:3] if "domain" in name else value, before[name])
    assert torch.equal(model.eval()(x, domains), expected)
    assert_close(model(1e-9 * new, 9), model.adapt(new)(new), 1e-5)


def test_an_adapted_centre_is_that_of_fit_center(dtype):
    x, domains = recordings(dtype=dtype)
    found = nn.WishartBatchNorm(4, dtype=dtype).adapt(x, domains).eval()(x, domains)
    for label in domains.unique():
        assert_close(te.fit_center(found[domains == label]).center, torch.eye(4), 1e-3)


@either_dispersion
@pytest.mark.parametrize("assign", [False, True])
def test_statistics_load_into_a_fresh_model_and_follow_its_type(assign, dispersion, single):
    make = functools.partial(nn.SPDNet, [4, 3], 2, dispersion=dispersion, dtype=single)
    (x, domains), model, file = recordings(dtype=single), make(), io.BytesIO()
    model(x, domains)
    torch.save(model.state_dict(), file)
    fresh = make(device="meta") if assign else make().adapt(x, 1)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    expected = model.eval()(x, domains)
    assert torch.equal(fresh.eval()(x, domains.tolist()), expected)
    assert_close(copy.deepcopy(fresh).double()(x, np.array(domains.tolist())), expected, 1e-4)
    with pytest.raises(te.InputError, match="Domain 1 "):
        fresh(x, 1)


@pytest.mark.parametrize("n", [6, 60, 6000])
def test_the_dispersion_becomes_one_despite_artefacts(n, single):
    x = matrices(200, 4, n=n, nu=1e12, dtype=single)
    layer = nn.WishartBatchNorm(4, dispersion=True, dtype=single)
    assert abs(distances(layer(x)).median() - 1) < 0.05
    for harm in ("loud", "quiet", "source", "dead"):
        found = layer(with_harm(x, harm, 0.05, 1e6))
        assert found.isfinite().all() and abs(distances(found[10:]).median() - 1) < 0.15
    layer(matrices(200, 4, n=4, dtype=single))
    assert abs(distances(layer.eval()(x)).median() - 1) < 0.25


@either_dispersion
@pytest.mark.parametrize("sizes", [(1,), (1, 2, 9), (8, 8)])
@pytest.mark.parametrize("kind", ["plain", "singular", "equal", "a zero domain"])
def test_degenerate_batches_stay_finite(kind, sizes, dispersion, single):
    x, domains = recordings(sizes, single, n=2 if kind == "singular" else 10)
    x = x[:1].expand_as(x) if kind == "equal" else x
    x = x * (domains != 70)[:, None, None] if kind == "a zero domain" else x
    x, model = x.clone().requires_grad_(), nn.SPDNet([4, 3], 2, dispersion=dispersion, dtype=single)
    for _ in range(2):
        model(x, domains).square().sum().backward()
    values = x.grad, *(p.grad for p in model.parameters()), *model.state_dict().values()
    assert all(value.isfinite().all() for value in values)


@either_dispersion
@pytest.mark.parametrize("batch", [6, 60])
def test_a_network_transfers_from_batches_of_any_mix(batch, dispersion):
    labels, domains = torch.arange(480) % 2, torch.arange(480) // 80
    gains = torch.randn(6, 4).exp()[domains] * torch.tensor([[1.0] * 4, [1.4, 1, 1, 1]])[labels]
    x = matrices(480, 4, n=200, nu=1e12, dtype=F32, center=torch.eye(4))
    x, model = x * gains[:, None] * gains[..., None], nn.SPDNet([4], 2, dispersion=dispersion)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        rows = torch.randperm(400)[:batch]
        optimizer.zero_grad()
        cross_entropy(model(x[rows], domains[rows]), labels[rows]).backward()
        optimizer.step()
    found = model.adapt(x[400:], 5).eval()(x[400:], 5).argmax(-1)
    assert (found == labels[400:]).float().mean() > 0.95


@either_dispersion
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_small_domains(reentrant, dispersion):
    (x, domains), found = recordings((30, 6, 4)), []
    for run in (lambda f, *a: f(*a), functools.partial(checkpoint, use_reentrant=reentrant)):
        layer = nn.WishartBatchNorm(4, dispersion=dispersion, dtype=F64)
        leaf = x.clone().requires_grad_()
        parts = zip(leaf.split(14), domains.split(14))
        sum(run(layer, *part).square().sum() for part in parts).backward()
        found.append(leaf.grad)
    assert_close(*found, 1e-10)


@pytest.mark.filterwarnings("ignore")
def test_domains_under_the_compiler():
    torch.compiler.reset()
    (x, domains), layer = recordings(), nn.WishartBatchNorm(4, dtype=F64)
    expected = copy.deepcopy(layer)(x, domains)
    assert_close(torch.compile(layer, backend="aot_eager")(x, domains), expected, 1e-9)


def test_a_flat_trial_gets_the_networks_bias():
    x, model = matrices(9, 4, dtype=F32), nn.SPDNet([4, 3], 2)
    x[0] = 0
    assert torch.equal(model(x)[0], model.classifier.bias * model.classifier.gain)


def test_the_shapes_of_domains():
    x, layer = matrices(10, 3, 4), nn.WishartBatchNorm(4, dtype=F64)
    domains = torch.arange(10) % 2
    assert_close(layer(x, domains), layer(x, domains[:, None].expand(10, 3)), 1e-12)
    assert_close(layer(x, np.arange(10)[::-1] % 2), layer(x, domains), 1e-12)
    assert layer(x[:0], domains[:0]).shape == (0, 3, 4, 4)
    for bad, message in [([0, 1, 2], "one for each"), (["a"] * 10, "integers"), (0.5, "integers")]:
        with pytest.raises(te.InputError, match=message):
            layer(x, bad)
    with pytest.raises(te.InputError, match="Domain 4 has 3 matrices"):
        layer.adapt(x[0], 4)
