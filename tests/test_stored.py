"""What a release stored still opens, and gives the same outputs.

``python tests/test_stored.py FOLDER`` writes the files of a new format.
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from support import C64, F32, ROOT, array, assert_close, matrices, vectors

import torch_ellip as te
from torch_ellip import nn, sklearn
from torch_ellip.structures import Factor, Kronecker, LowRank, Persymmetric, Toeplitz

FORMATS = sorted((ROOT / "tests" / "stored").glob("format*"))
pytestmark = [
    pytest.mark.host,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]


def learnable(value):
    return torch.nn.Parameter(torch.tensor(value))


def with_head(dtype):
    return torch.nn.Sequential(
        nn.Covariance(te.StudentT(learnable(5.0)), learnable(0.1)),
        nn.WishartBatchNorm(4, affine=False, dtype=dtype),
        nn.WishartDiscriminant(4, 3, family=te.StudentT(torch.tensor(7.0)), dtype=dtype),
    )


def spdnet(dtype):
    return torch.nn.Sequential(nn.Covariance(), nn.SPDNet([4, 3, 2], 3, dtype=dtype))


def with_domains():
    return nn.SPDNet([4, 3], 2, dispersion=True)


STRUCTURES = Toeplitz(), Persymmetric(), Kronecker(1, 3), LowRank(1)
NETWORKS = {
    f"{build.__name__}_{field}": (build, dtype)
    for build in (spdnet, with_head)
    for field, dtype in (("real", F32), ("complex", C64))
}
TABLE_FAMILIES = te.Huber(0.8), te.Tyler(), te.Kotz(), te.Weibull(), te.GeneralizedGaussian()


def write(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    for name, (build, dtype) in NETWORKS.items():
        model, x = build(dtype), vectors(6, 20, 4, dtype=dtype).mT
        model(x).square().mean().backward()
        torch.optim.Adam(model.parameters(), 0.05).step()
        stored = {"state": model.state_dict(), "input": x, "output": model.eval()(x).detach()}
        torch.save(stored, folder / f"{name}.pt")
    S, X = array(matrices(20, 3)), array(vectors(40, 3))
    estimators = [
        (sklearn.WishartDiscriminantAnalysis().fit(S, ["a", "b"] * 10), "predict_proba", S),
        (
            sklearn.WishartMixture(2, family=te.Gaussian(), random_state=0).fit(S),
            "score_samples",
            S,
        ),
        (sklearn.WishartMixture(2, random_state=0).fit(S), "predict_proba", S),
        (sklearn.Covariances(te.StudentT(4), shrinkage=0.1), "transform", X.T[None]),
        *((sklearn.EllipticalCovariance(f).fit(X), "score", X) for f in TABLE_FAMILIES),
    ]
    estimators += [
        (sklearn.CovarianceClassifier().fit(S, ["a", "b"] * 10), "predict_proba", S),
        (sklearn.TangentSpace().fit(S), "transform", S),
        (sklearn.Recenter(half_life=50).partial_fit(S), "transform", S),
        (sklearn.ArtefactDetector().partial_fit(S), "decision_function", S),
        (sklearn.EllipticalCovariance("student", structure=Factor(1)).fit(X), "mahalanobis", X),
        *((sklearn.Covariances(structure=x), "transform", X.T[None]) for x in STRUCTURES),
    ]
    model, x, domains = with_domains(), matrices(20, 4, dtype=F32), torch.arange(20) % 2
    model(x, domains)
    stored = {"state": model.state_dict(), "input": (x, domains)}
    torch.save(stored | {"output": model.eval()(x, domains).detach()}, folder / "domains.pt")
    stored = [(model, name, x, getattr(model, name)(x)) for model, name, x in estimators]
    (folder / "estimators.pkl").write_bytes(pickle.dumps(stored, protocol=5))


def test_the_first_format_is_kept():
    assert FORMATS[0].name == "format1"


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
@pytest.mark.parametrize("name", NETWORKS)
def test_state_dicts(name, folder):
    (build, dtype), stored = NETWORKS[name], torch.load(folder / f"{name}.pt")
    model = build(dtype)
    model.load_state_dict(stored["state"])
    assert_close(model.eval()(stored["input"]), stored["output"], 1e-4)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_estimators(folder):
    for model, method, x, expected in pickle.loads((folder / "estimators.pkl").read_bytes()):
        assert_close(getattr(model, method)(x), expected, 1e-6)
        assert model.get_params(deep=False).keys() == type(model)().get_params(deep=False).keys()


@pytest.mark.parametrize("folder", FORMATS[2:], ids=lambda path: path.name)
def test_domains(folder):
    model, stored = with_domains(), torch.load(folder / "domains.pt")
    model.load_state_dict(stored["state"])
    assert_close(model.eval()(*stored["input"]), stored["output"], 1e-4)


def test_a_layer_pickled_whole_in_format_1_gains_the_later_buffers():
    model, x = nn.SPDNet([4, 3], 2), matrices(9, 4, dtype=F32)
    model(x)
    for layer in model.features:
        for name in ("support", "running_reach"):
            layer._buffers.pop(name, None)
    opened = pickle.loads(pickle.dumps(model))
    expected = opened.eval()(x)
    opened.train()(1e6 * x)
    assert torch.equal(opened.eval()(x), expected)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
