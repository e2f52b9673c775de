"""The scikit-learn estimators and the diagnostics."""

from functools import partial

import numpy as np
import pyriemann
import real_data
import torch
from pyriemann.geometry.mean import mean_riemann

import torch_ellip as te
from torch_ellip import sklearn as ours

from . import batched_numpy
from .harness import OTHER, Row, short
from .inputs import C128, F32, F64, STUDENT, matrices, spd
from .peers import one_start_kmeans


def classifier_rows(name, X, y, test, targets, device):
    mine, peer = ours.WishartDiscriminantAnalysis(device=device), pyriemann.classification.MDM()
    yield Row(
        f"discriminant fit and predict, {name}",
        lambda: mine.fit(X, y).predict(test),
        {"pyriemann MDM": lambda: peer.fit(X, y).predict(test)},
        targets[0],
        agree=OTHER,
    )
    mine.fit(X, y), peer.fit(X, y)
    yield Row(
        f"discriminant predict, {name}",
        partial(mine.predict, test),
        {"pyriemann MDM": partial(peer.predict, test)},
        targets[1],
        agree=OTHER,
    )


def center_rows(device):
    for count, p, dtype in [
        (100, 22, F64),
        (300, 16, F32),
        (1000, 3, C128),
        (64, 64, F64),
        (30, 8, F64),
    ]:
        C = spd(count, p, dtype, device)
        tol = 1e-5 if dtype == F32 else 1e-8
        yield Row(
            f"fit_center, {count} × {p} {short(dtype)}",
            partial(te.fit_center, C),
            {"pyriemann mean_riemann": partial(mean_riemann, C.cpu().numpy(), tol=tol)},
            5,
            agree=OTHER,
        )
    sets = spd(200 * 30, 8, F64, device).view(200, 30, 8, 8)
    looped = {"pyriemann mean_riemann": lambda: [mean_riemann(x) for x in sets[:10].cpu().numpy()]}
    yield Row("fit_center, 200 × 30 × 8", partial(te.fit_center, sets), looped, 5, 20, OTHER)


def rows(device):
    yield from center_rows(device)
    if real_data.DEFAULT_FOLDER.exists():
        yield from classifier_rows("PolSAR", *real_data.polsar_split()[:3], (2, 10), device)
        yield from classifier_rows("SSVEP", *next(real_data.ssvep_splits())[:3], (1, 1), device)
        pixels = real_data.load("polsar_sanfrancisco.npz")["T"].reshape(-1, 3, 3)[:100_000]
        kmeans = one_start_kmeans(8)
        mixture = ours.WishartMixture(8, random_state=0, device=device)
        yield Row(
            "mixture, 100,000 × 3 complex, 8 classes",
            partial(mixture.fit, pixels),
            {"pyriemann Kmeans, one start": partial(kmeans.fit, pixels)},
            10,
            agree=OTHER,
        )

    trials = np.random.default_rng(0).standard_t(5, (200, 22, 500))
    # pyriemann's Huber is no peer: on real data its scale falls without end.
    theirs = pyriemann.estimation.Covariances
    student = theirs("stu", nu=10, tol=1e-8, n_iter_max=2000, assume_centered=True)
    huber = partial(batched_numpy.huber, trials.transpose(0, 2, 1).copy())
    for family, centred, peers in [
        (te.Gaussian(), False, {"pyriemann": partial(theirs("scm").transform, trials)}),
        (STUDENT, True, {"pyriemann": partial(student.transform, trials)}),
        (te.Huber(), False, {"batched NumPy": huber}),
    ]:
        mine = ours.Covariances(family, assume_centered=centred, device=device)
        name = f"Covariances({type(family).__name__}), 200 × 22 × 500"
        yield Row(name, partial(mine.transform, trials), peers, 2, agree=1e-6)
    table = trials.reshape(-1, 22)[:20000]
    yield Row(
        "EllipticalCovariance, 20000 × 22",
        lambda: ours.EllipticalCovariance(device=device).fit(table).covariance_[None],
        {"NumPy": partial(batched_numpy.huber, table[None])},
        2,
        agree=1e-6,
    )

    S = matrices(100, 100, 8, 20, torch.float64, device)
    refit = {"floor: one fit": partial(te.fit_wishart, S, 20, STUDENT)}
    fit = te.fit_wishart(S, 20, STUDENT)
    yield Row(
        "outlier_p_values, 100 × 100 × 8", partial(te.diagnostics.outlier_p_values, S, fit), refit
    )
    yield Row(
        "change_test, 100 × 100 × 8",
        partial(te.diagnostics.change_test, S[:, :50], S[:, 50:], 20, STUDENT),
        refit,
    )
    yield Row(
        "confidence_region, 100 × 100 × 8",
        lambda: te.diagnostics.confidence_region(fit).contains(fit.center[0]),
        refit,
    )
    yield Row(
        "goodness_of_fit with 199 resamples, 100 × 8",
        partial(te.diagnostics.goodness_of_fit, S[0], te.fit_wishart(S[0], 20, STUDENT)),
        {"floor: 200 fits": partial(te.fit_wishart, torch.cat([S, S]), 20, STUDENT)},
    )
