"""Every public entry on a pretend GPU, against its answer on the CPU."""

import pytest
import torch
from entries import CENTRES, DECISIONS, SCATTERS, SIGNALS, labels
from paths import all_in_torch
from stand_in import GPU, pretend_gpu, tf32
from support import C64, F32, F64, STUDENT, array, assert_close, matrices, spd, sym, vectors

import torch_ellip as te
from torch_ellip import detection, diagnostics, manifolds, nn, sklearn, structures
from torch_ellip.fitting.samples import base
from torch_ellip.linalg import eigen

pytestmark = pytest.mark.host
M, WEIGHTS = manifolds.PositiveDefinite(), 1.0 + torch.arange(30) % 3


def seeded(make, like):
    torch.manual_seed(1)
    return make(like.dtype).to(like.device)


def gradient(function, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(function(leaf).abs().square().sum(), leaf)[0]


def network(S, dispersion=False, domains=None):
    model = seeded(lambda dtype: nn.SPDNet([4, 3, 3], 2, dispersion=dispersion, dtype=dtype), S)
    return model(S, domains) + model.adapt(S, domains).eval()(S, domains)


def geometry(manifold, S):
    x, y = manifold.projx(S), manifold.projx(S.flip(0))
    u = manifold.logmap(x, y)
    found = manifold.expmap(x, u / 2) + manifold.retr(x, u / 9) + manifold.transp(x, y, u)
    found = found + manifold.egrad2rgrad(x, u) + manifold.proju(x, y)
    sizes = manifold.inner(x, u, keepdim=True) + manifold.dist(x, y, keepdim=True)
    return found * sizes + manifold.geodesic(torch.linspace(0, 1, len(x)), x, y)


def stiefel(S):
    x = (stiefel := manifolds.Stiefel()).projx(S[..., :2])
    u = stiefel.proju(x, S[..., 2:]) / 100
    return stiefel.expmap(x, u) + stiefel.retr(x, u)


def structured(structure):
    return lambda X: te.fit_elliptical(X, STUDENT, structure=structure).scatter


OF_MATRICES = (
    CENTRES
    | DECISIONS
    | {
        "sqrtm": te.linalg.sqrtm,
        "gradient of a fit": lambda S: gradient(CENTRES["unknowns"], S),
        "gradient of a centre": lambda S: gradient(CENTRES["fit_center"], S),
        "auto": lambda S: te.fit_center(S, shrinkage="auto").center,
        "omnibus_test": lambda S: diagnostics.omnibus_test(S, 10, te.Tyler()).statistic,
        "cramer_rao_bound": lambda S: diagnostics.cramer_rao_bound(te.fit_wishart(S, 10, STUDENT)),
        "confidence_region": lambda S: diagnostics.confidence_region(te.fit_wishart(S, 10)).p_value(
            S.mean(0) / 9
        ),
        "models on NumPy": lambda S: te.models.fit_discriminant(S, labels(S)).logits(array(S)),
    }
)
# These compute in their input's precision.
NARROW = {
    "SPDNet": network,
    "domains": lambda S: network(S, True, torch.arange(30) % 2),
    "gradient of SPDNet": lambda S: gradient(network, S),
    "head": lambda S: seeded(lambda dtype: nn.WishartDiscriminant(4, 2, dtype=dtype), S)(S),
    "WishartPool": CENTRES["WishartPool"],
    "functions": lambda S: te.linalg.expm(te.linalg.logm(S)) + te.linalg.powm(S, torch.tensor(0.3)),
    "gradient of logm": lambda S: gradient(te.linalg.logm, S),
    "many tiny matrices": lambda S: te.linalg.logm(S[:, :3, :3].repeat(200, 1, 1)),
    "PositiveDefinite": lambda S: geometry(M, S),
    "UnitDeterminant": lambda S: geometry(manifolds.UnitDeterminant(), S),
    "Fisher": lambda S: geometry(manifolds.EllipticalWishartManifold(10, STUDENT), S),
    "Stiefel": stiefel,
    "pairwise_dist": M.pairwise_dist,
    "Wishart": lambda S: te.EllipticalWishart(10, S[0], STUDENT).log_prob(S),
    "Elliptical": lambda S: te.Elliptical(S[0, 0], S[0], STUDENT).log_prob(S),
    "compound": lambda S: te.CompoundGaussian(S[0, 0], S[0], S[0, 0].abs()).log_prob(S),
    "Covariance": lambda S: nn.Covariance(shrinkage=torch.full((30,), 0.1)).to(S.device)(S),
    "windows": lambda S: te.fit_windows(S.view(10, 12, 4), 7, te.Huber(), guard=3).mahalanobis,
    "windows of matrices": lambda S: te.fit_windows(S.view(5, 6, 4, 4), 3, n=10).mahalanobis,
}
OF_ROWS = SCATTERS | {
    "nonlinear": lambda X: te.fit_elliptical(X[:5], te.StudentT(), shrinkage="nonlinear").scatter,
    "gaps": lambda X: (
        te.fit_elliptical(X.masked_fill(X.real > 1.5, torch.nan), nan_policy="omit").scatter
    ),
    "Tyler, known location": lambda X: te.fit_elliptical(X, te.Tyler(), 0).scatter,
    "Toeplitz": structured(structures.Toeplitz()),
    "Kronecker": structured(structures.Kronecker(2, 2)),
    "Factor": structured(structures.Factor()),
    "anmf": lambda X: (
        detection.anmf(X[:3], X[3], te.fit_elliptical(X, shrinkage=0.2), draws=512).p_value
    ),
    "rx": lambda X: detection.rx(X[:3], te.fit_elliptical(X)).p_value,
}
ENTRIES = [
    pytest.param(entry, make, id=name)
    for entries, make in [
        (OF_MATRICES | NARROW, lambda dtype: matrices(30, 4, dtype=dtype)),
        (OF_ROWS, lambda dtype: vectors(30, 4, dtype=dtype)),
        (SIGNALS, lambda dtype: vectors(3, 30, 4, dtype=dtype).mT),
    ]
    for name, entry in entries.items()
]


@pytest.mark.parametrize("dtype", [F64, C64], ids=["real", "complex64, TF32"])
@pytest.mark.parametrize(("entry", "make"), ENTRIES)
def test_the_answer_is_the_cpus(entry, make, dtype):
    x = make(dtype)
    expected = entry(x)
    with pretend_gpu(), tf32():
        found = array(entry(x.to(GPU)))
    assert_close(found, expected, 1e-4 if dtype == C64 else 2e-5)


@pytest.mark.parametrize("name", [name for name in NARROW if "gradient" not in name])
def test_autocast_changes_nothing(name):
    S, entry = matrices(30, 4, dtype=F32), NARROW[name]
    with all_in_torch():
        expected = entry(S)
        with torch.autocast("cpu", torch.bfloat16):
            found = entry(S)
    assert found.dtype == F32
    assert_close(found, expected, 1e-6)


def test_arguments_may_stay_on_the_cpu_when_a_device_is_named():
    S, X, nu = matrices(30, 4), vectors(30, 4), torch.tensor([3.0, 9.0])
    calls = [
        lambda **o: te.fit_wishart(S, nu + 7, te.StudentT(nu), sample_weight=WEIGHTS, **o).center,
        lambda **o: te.fit_elliptical(X, te.Huber(), X[0], shrinkage="auto", **o).scatter,
        lambda **o: te.fit_windows(X.view(5, 6, 4), 5, te.StudentT(nu[0]), X[0], **o).scatter,
        lambda **o: sklearn.CovarianceClassifier(**o).fit(S, labels(S), WEIGHTS).predict_proba(S),
        lambda **o: sklearn.WishartMixture(random_state=0, **o).fit(S, None, WEIGHTS).centers_,
        lambda **o: sklearn.Recenter(**o).fit_transform(S, None, WEIGHTS),
        lambda **o: sklearn.ArtefactDetector(**o).fit(S, None, WEIGHTS).score_samples(S),
        lambda **o: sklearn.EllipticalCovariance(**o).fit(X, None, WEIGHTS).covariance_,
    ]
    for call in calls:
        with pretend_gpu() as log:
            found = array(call(device=GPU))
        assert log.operations
        assert_close(found, call(), 1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_device_0_is_the_first_gpu():
    with pytest.raises((AssertionError, RuntimeError)):
        sklearn.Covariances(device=0).transform(vectors(2, 9, 3).mT)


@pytest.mark.parametrize("p", [1, 2, 3, 4])
@pytest.mark.parametrize("scale", [1e-26, 1e12])
def test_many_tiny_matrices_need_no_solver(scale, p, single):
    for dtype in (single, torch.promote_types(single, F64)):
        kinds = spd(2000, p, dtype=dtype, condition=1e6), sym(torch.randn(2000, p, p, dtype=dtype))
        x = scale * torch.cat([*kinds, torch.eye(p).expand(100, p, p), torch.zeros(1, p, p)])
        with pretend_gpu() as log:
            values, basis = (y.cpu() for y in eigen.eigh(x.to(GPU)))
        allowed = 30 * torch.finfo(dtype).eps
        assert not log.decompositions
        assert (
            ((basis * values[:, None]) @ basis.mH - x).abs().amax((1, 2))
            <= allowed * x.abs().amax((1, 2))
        ).all()
        assert ((basis.mH @ basis - torch.eye(p)).abs() < allowed).all()


@pytest.mark.filterwarnings("ignore")
def test_compiled_layers_keep_both_guards():
    model, graphs = torch.nn.Sequential(nn.BiMap(6, 5), nn.LogEig()).to(GPU), []
    torch.compiler.reset()
    with tf32():
        compiled = torch.compile(model, backend=lambda x, _: graphs.append(x) or x, fullgraph=True)
        compiled(torch.empty(5000, 6, 6, device=GPU))
    code = "".join(getattr(x, "code", "") for x in graphs[0].modules())
    assert code.count("linalg_eigh(") == 3 and "float64" in code


def test_no_decomposition_is_larger_than_its_workspace_allows(monkeypatch):
    monkeypatch.setattr(eigen, "_WORKSPACE", 2**22)
    X = vectors(60, 12, 6) * (torch.arange(6) > 0)
    with pretend_gpu() as log:
        assert not te.fit_elliptical(X.to(GPU), on_failure="mask").converged.any()
        nn.LogEig()(spd(60, 6).to(GPU))
    assert 0 < max(log.decompositions) < 16


@pytest.mark.parametrize(
    "as_given", [lambda x: x, lambda x: array(x)[::-1]], ids=["tensor", "array"]
)
def test_streamed_data_is_sent_once_as_stored_if_it_fits(as_given, monkeypatch):
    S, sent = matrices(3000, 4, dtype=F32), []
    for free in (2**20, 2**18):
        monkeypatch.setattr(base, "free_bytes", lambda device, free=free: free)
        with pretend_gpu() as log:
            found = te.fit_wishart(as_given(S), 10, STUDENT, device=GPU).center
        assert_close(found, te.fit_wishart(S, 10, STUDENT).center, 1e-4)
        sent.append(log.bytes_sent / S.nbytes)
    assert sent[0] < 1.1 and 2 < sent[1] < 12
