import copy
import io
import pickle

import pytest
import torch
from support import (
    C64,
    C128,
    F32,
    F64,
    STUDENT,
    CustomStudent,
    assert_close,
    matrices,
    spd,
    vectors,
)
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import torch_ellip as te
from torch_ellip import nn
from torch_ellip._geoopt import ManifoldParameter, RiemannianAdam


def task(dtype, scale=1.0):
    x = [matrices(24, 5, n=20, dtype=dtype, center=spd(5, dtype=dtype)) for _ in range(3)]
    return torch.cat(x) * scale, torch.arange(3).repeat_interleave(24)


def network(dtype):
    return nn.SPDNet([5, 4], 3, dtype=dtype)


def with_head(dtype):
    return torch.nn.Sequential(
        nn.BiMap(5, 4, dtype=dtype),
        nn.WishartBatchNorm(4, dtype=dtype),
        nn.ReEig(),
        nn.WishartDiscriminant(4, 3, dtype=dtype),
    )


def head_alone(dtype):
    return nn.WishartDiscriminant(5, 3, dtype=dtype)


def manifolds(model):
    return {k: p.manifold.name for k, p in model.named_parameters() if hasattr(p, "manifold")}


def gradients(model, x, call=None):
    model.zero_grad()
    (model if call is None else call)(x).float().square().sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def to_own_double(model):
    return model.to(torch.promote_types(next(model.parameters()).dtype, F64))


OPTIMIZERS = {
    "RiemannianAdam": (lambda p: RiemannianAdam(p, lr=0.05), 60),
    "RiemannianCG": (lambda p: te.optim.RiemannianCG(p, max_iter=5), 3),
    "Adam": (lambda p: torch.optim.Adam(p, lr=0.05), 60),
    "SGD": (lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9), 60),
}


@pytest.mark.parametrize("build", [network, with_head, head_alone])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_trains_in_volts_squared(name, build, single):
    (x, y), model = task(single, 1e-12), build(single)
    optimizer = OPTIMIZERS[name][0](model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        return loss

    for _ in range(OPTIMIZERS[name][1]):
        optimizer.step(closure)
    assert (model.eval()(x).argmax(-1) == y).float().mean() > 0.95
    if name.startswith("Riemannian"):
        points = [p for p in model.parameters() if isinstance(p, ManifoldParameter)]
        assert all(p.manifold.check_point_on_manifold(p.detach()) for p in points)


def test_a_batch_of_one_keeps_its_information(single):
    (x, _), model = task(single), network(single)
    model(x)
    assert (model(x[:1]) - model(x[-1])).abs().max() > 0.01
    assert gradients(model, x[:1]).isfinite().all()


@pytest.mark.parametrize("build", [network, with_head])
@pytest.mark.parametrize("how", ["load", "assign", "meta", "deepcopy", "pickle"])
def test_copies_keep_numbers_and_manifolds(how, build, single):
    (x, _), model, file = task(single), build(single), io.BytesIO()
    model(x)
    torch.save(model.state_dict(), file)
    if how in ("deepcopy", "pickle"):
        other = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    else:
        other = build(single).to("meta") if how == "meta" else build(single)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=how != "load")
    assert manifolds(other) == manifolds(model) != {}
    assert torch.equal(other.eval()(x), model.eval()(x))


@pytest.mark.parametrize("build", [network, with_head])
@pytest.mark.filterwarnings("ignore:Complex modules")  # From torch, on any cast to complex.
@pytest.mark.parametrize("convert", [lambda m: m.double(), lambda m: m.to(F64), to_own_double])
def test_conversions_keep_the_field_and_manifolds(convert, build, single):
    (x, _), model = task(single), build(single)
    other = convert(copy.deepcopy(model))
    assert {p.dtype for p in other.parameters()} <= {F64, C128}
    assert manifolds(other) == manifolds(model)
    assert_close(other(x.to(C128 if single == C64 else F64)), model(x), 1e-4)


def test_autocast_leaves_the_matrices_in_single_precision(device):
    model = torch.nn.Sequential(nn.Covariance(), network(F32).features)
    signals = vectors(16, 30, 5, dtype=F32).mT
    expected = gradients(model, signals)
    with torch.autocast(device.type, torch.bfloat16):
        assert model(signals).dtype == F32
        found = model(signals).square().sum()
    model.zero_grad()
    found.backward()
    assert_close(torch.cat([p.grad.flatten() for p in model.parameters()]), expected, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, single):
    model = torch.nn.Sequential(nn.Covariance(STUDENT), network(single))
    signals = vectors(16, 30, 5, dtype=single).mT.requires_grad_()
    found = gradients(model, signals, lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert_close(found, gradients(model, signals), 1e-5)


def test_inference_mode_and_its_tensors(single):
    (x, _), model = task(single), network(single)
    with torch.inference_mode():
        made = x.clone()
        found = model(made)
    assert_close(found, model(x), 1e-5)
    expected = te.fit_wishart(x, None, te.StudentT()).center
    assert_close(te.fit_wishart(made, None, te.StudentT(), method="cg").center, expected, 1e-4)
    with torch.inference_mode():
        for method in ("auto", "cg", "adam"):
            fit = te.fit_wishart(made, None, te.StudentT(), method=method)
            assert_close(fit.center, expected, 1e-3)
            assert te.fit_compound_gaussian(made[:, 0], method=method).converged
            assert te.fit_elliptical(made[:, 0], CustomStudent(4.0), method=method).converged


# torch's compiler warns about its own internals.
compiler_warnings = pytest.mark.filterwarnings("ignore")


@compiler_warnings
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_plain_layers_compile_to_one_graph(backend):
    torch.compiler.reset()
    model = torch.nn.Sequential(nn.BiMap(5, 4), nn.ReEig(0.3), nn.LogEig(), nn.Vectorize())
    x, compiled = task(F32)[0], torch.compile(model, fullgraph=True, backend=backend)
    assert_close(compiled(x), model(x), 1e-5)
    assert_close(gradients(model, x, compiled), gradients(model, x), 1e-4)


@compiler_warnings
@pytest.mark.parametrize("build", [network, with_head])
def test_whole_networks_compile_to_the_same_numbers(build, single):
    torch.compiler.reset()
    x, model = task(single)[0], build(single)
    compiled = torch.compile(model, backend="aot_eager")
    assert_close(gradients(model, x, compiled), gradients(model, x), 1e-4)
    model.eval()
    assert_close(compiled(x), model(x), 1e-5)
