"""What a GPU needs, shown without one."""

import pytest
import torch
from support import F32, STUDENT, CustomStudent, assert_close, matrices, spd, vectors
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ellip as te
from torch_ellip import diagnostics, nn
from torch_ellip.linalg import basics

aten = torch.ops.aten


class Waits(TorchDispatchMode):
    """Counts the operations that make the host wait for a GPU."""

    READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2)
    CHECKS = (aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd)

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        packet = function.overloadpacket
        masked = packet is aten.index and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        if masked or packet in self.READS + self.CHECKS:
            self.seen.append(packet)
        return function(*args, **kwargs or {})


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(basics, "_CPU_BRANCHES", False)


def waits(call):
    with Waits() as counter:
        call()
    return counter.seen


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("batch", [1, 700])
@pytest.mark.parametrize(
    ("make", "fit"),
    [
        (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, **o)),
        (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, method="cg", **o)),
        (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, method="adam", **o)),
        (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), **o)),
        (vectors, lambda X, **o: te.fit_elliptical(X, te.Huber(), **o)),
        (vectors, lambda X, **o: te.fit_compound_gaussian(X, **o)),
        (vectors, lambda X, **o: te.fit_compound_gaussian(X, method="cg", **o)),
    ],
)
def test_one_wait_for_each_iteration(make, fit, batch):
    data = make(batch, 12, 3)
    few, more = (
        len(waits(lambda limit=limit: fit(data, max_iter=limit, on_failure="mask")))
        for limit in (2, 4)
    )
    assert more - few <= 2 and few < 120


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("shape", [(8, 6), (2000, 4)])
def test_plain_layers_wait_only_for_eigh(shape, single):
    p = shape[1]
    layers = nn.Covariance(), nn.BiMap(p, p - 1, dtype=single), nn.ReEig(), nn.LogEig()
    model, x = torch.nn.Sequential(*layers, nn.Vectorize()), torch.randn(*shape, 20, dtype=single)
    seen = waits(lambda: model(x).sum().backward())
    assert seen == [aten._linalg_eigh] * 2


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_network_step_decomposes_once_and_batch_norm_never():
    x = matrices(16, 8, dtype=F32)
    for model, count in ((nn.SPDNet([8, 6], 2), 1), (nn.WishartBatchNorm(8), 0)):
        assert waits(lambda m=model: m(x).sum().backward()).count(aten._linalg_eigh) == count


def everything(S, X, big, model):
    for family in (te.Gaussian(), STUDENT, te.Kotz(2, 2, 0.3), CustomStudent(5.0)):
        law = te.EllipticalWishart(10, S[0], family)
        yield law.log_prob(law.sample((2,))), law.entropy(), law.variance, law.mode
        law = te.Elliptical(X[0], S[0], family)
        yield law.log_prob(law.sample((2,))), law.entropy(), law.variance, law.mean
        for method in ("auto", "cg", "adam"):
            yield (te.fit_wishart(S, 10, family, method=method, tol=1e-3).center,)
    for family in (te.StudentT(), te.Tyler(), te.Huber()):
        yield (te.fit_elliptical(X, family, shrinkage="auto").scaled_scatter(),)
    for method in ("auto", "cg", "adam"):
        yield (te.fit_compound_gaussian(X, method=method, tol=1e-3).distribution().rsample(),)
    yield (te.fit_windows(X.view(8, 5, 3), 5, te.Tyler(), on_failure="mask").scatter,)
    fit = te.fit_wishart(S, None, te.StudentT(), sample_weight=[1.0] * 40)
    yield diagnostics.outlier_p_values(S, fit), diagnostics.cramer_rao_bound(fit)
    yield diagnostics.goodness_of_fit(S, fit, 3) + diagnostics.change_test(S[:9], S[9:], 10)
    yield (diagnostics.confidence_region(fit).p_value(S[0]),)
    yield (te.models.fit_discriminant(S, [0, 1] * 20).logits(S),)
    yield (
        diagnostics.outlier_p_values(S, te.fit_center(S, shrinkage="auto")),
        te.fit_center(S).center,
    )
    yield (te.fit_wishart(S, 10, te.BetaPrime(3, 2)).distribution().rsample(),)
    yield (te.models.fit_mixture(S, 2, seed=0).score_samples(S),)
    for M in (te.manifolds.EllipticalWishartManifold(10, STUDENT), te.manifolds.UnitDeterminant()):
        for x in (S, big):
            y = x.flip(0)
            yield M.dist(x, y), M.expmap(x, M.logmap(x, y)), M.transp(x, y, x), M.frechet_mean(x)
    yield model(S), nn.WishartPool()(S), nn.Covariance(te.Tyler())(X.T), te.linalg.sqrtm(big)


@pytest.mark.parametrize("tracked", [False, True])
def test_nothing_is_created_on_the_default_device(tracked, dtype, device):
    data = matrices(40, 3, dtype=dtype), vectors(40, 3, dtype=dtype), spd(1000, 3, dtype=dtype)
    data, model = [x.requires_grad_(tracked) for x in data], nn.SPDNet([3, 2], 2, dtype=dtype)
    with torch.device("meta"):
        for results in everything(*data, model):
            assert all(x.device.type == device.type and x.isfinite().all() for x in results)
            if any(x.requires_grad for x in results):
                sum(x.abs().sum() for x in results).backward(retain_graph=True)


def test_reduced_precision_products_do_not_change_a_fit(single, device):
    S, X = matrices(50, 16, n=20, dtype=single), vectors(200, 16, dtype=single)

    def fits():
        return te.fit_wishart(S, 20, STUDENT).center, te.fit_elliptical(X, te.Tyler()).scatter

    expected = fits()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            found = fits()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(torch.stack(found), torch.stack(expected), 1e-7)


def test_mixed_devices_are_refused():
    S, elsewhere = matrices(5, 3), torch.ones(5, device="meta")
    with pytest.raises(te.InputError, match="sample_weight is on device meta"):
        te.fit_wishart(S, 10, sample_weight=elsewhere)
    with pytest.raises(te.InputError, match="location is on device meta"):
        te.fit_elliptical(vectors(9, 5), STUDENT, elsewhere)
    with pytest.raises(te.InputError, match="layer on meta"):
        nn.BiMap(3, 2).to("meta")(S)
