"""The default classifier, the tangent space, transfer and streams."""

import itertools
from functools import partial

import numpy as np
import real_data
import torch
from pyriemann.artifact_detection import Potato
from pyriemann.classification import TSClassifier
from pyriemann.tangentspace import TangentSpace
from pyriemann.transfer import TLCenter, encode_domains
from sklearn.linear_model import LogisticRegression

from torch_ellip import sklearn as ours

from .harness import OTHER, Row, short
from .inputs import C128, F64, as_real, spd

WINDOWS = 200


def classifier_rows(name, split, device):
    X, y, test = (x.astype(np.result_type(x, float)) if x.ndim > 1 else x for x in split[:3])
    real, real_test = (as_real(torch.tensor(x)).numpy() for x in (X, test))
    mine, peer = (
        ours.CovarianceClassifier(device=device),
        TSClassifier(clf=LogisticRegression(max_iter=1000)),
    )
    yield Row(
        f"CovarianceClassifier fit, {name}",
        partial(mine.fit, X, y),
        {"pyriemann TSClassifier": partial(peer.fit, real, y)},
        1 / 3,
        agree=OTHER,
    )
    yield Row(
        f"CovarianceClassifier predict, {name}",
        partial(mine.fit(X, y).predict, test),
        {"pyriemann TSClassifier": partial(peer.fit(real, y).predict, real_test)},
        agree=OTHER,
    )


def stream(model, items):
    """A call that gives a running stream its next items, one at a time."""
    endless = itertools.cycle(items[:, None])

    def call():
        for one in itertools.islice(endless, WINDOWS):
            model.partial_fit(one)

    model.fit(items)
    return call


def rows(device):
    for count, p, dtype in [(100, 22, F64), (2000, 8, F64), (300, 64, F64), (5000, 3, C128)]:
        X, size = spd(count, p, dtype, "cpu").numpy(), f"{count} × {p} {short(dtype)}"
        mine, peer = ours.TangentSpace(device=device), TangentSpace()
        for method in ("fit_transform", "transform"):
            calls = [partial(getattr(x.fit(X), method), X) for x in (mine, peer)]
            yield Row(
                f"TangentSpace {method}, {size}", calls[0], {"pyriemann": calls[1]}, 5, 1, OTHER
            )

    X, domains = spd(600, 22, F64, "cpu").numpy(), np.arange(600) % 6
    encoded = encode_domains(X, domains, domains.astype(str))
    yield Row(
        "Recenter, 6 × 100 × 22",
        partial(ours.Recenter(device=device).fit_transform, X, domains=domains),
        {"pyriemann TLCenter": partial(TLCenter("0").fit_transform, *encoded)},
        2,
        agree=OTHER,
    )
    yield Row(
        "ArtefactDetector fit and predict, 600 × 22",
        partial(ours.ArtefactDetector(device=device).fit_predict, X),
        {"pyriemann Potato": lambda: Potato().fit(X).predict(X)},
        2,
        agree=OTHER,
    )
    X, table = spd(2000, 24, F64, "cpu", 100).numpy(), torch.randn(2000, 24).double().numpy()
    for make, life in itertools.product(
        (ours.ArtefactDetector, ours.Recenter, ours.EllipticalCovariance), (None, 200)
    ):
        items = table if make is ours.EllipticalCovariance else X
        yield Row(
            f"{make.__name__}(half_life={life}), {WINDOWS} calls of partial_fit, p = 24",
            stream(make(half_life=life, device=device), items),
            {"pyriemann Potato": stream(Potato(), X)},
            agree=OTHER,
        )

    if real_data.DEFAULT_FOLDER.exists():
        for name, split in {
            "SSVEP": next(real_data.ssvep_splits()),
            "motor imagery": next(real_data.imagery_splits()),
            "EMG": next(real_data.emg_splits()),
            "PolSAR": real_data.polsar_split(),
            "Indian Pines": real_data.pines_split(),
        }.items():
            yield from classifier_rows(name, split, device)
