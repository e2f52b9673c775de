"""Chosen shrinkage, structures, gaps, detectors and the omnibus test."""

from functools import partial

import numpy as np
import scipy.stats
import torch
from sklearn.covariance import LedoitWolf

import torch_ellip as te
from torch_ellip.structures import Factor, Kronecker, LowRank, Persymmetric, Toeplitz

from .harness import OTHER, Row
from .inputs import C128, F64, STUDENT, matrices, vectors
from .structured import PARAMETERS, descended


def numpy_em(X, nu=5.0):
    """Student's EM, with one solve for each row that has gaps."""
    gaps, p = np.isnan(X), X.shape[1]
    mean, scatter = np.nanmean(X, 0), np.diag(np.nanvar(X, 0))
    for _ in range(2000):
        precision, rows, unseen = np.linalg.inv(scatter), np.where(gaps, 0, X - mean), 0 * scatter
        for row, own in zip(rows, gaps):
            block = np.linalg.inv(precision[np.ix_(own, own)])
            row[own] = -block @ (precision[own] @ row)
            unseen[np.ix_(own, own)] += block
        weights = (nu + p - gaps.sum(1)) / (nu + ((rows @ precision) * rows).sum(1))
        mean, last = mean + weights @ rows / weights.sum(), scatter
        scatter = ((rows.T * weights) @ rows + unseen) / weights.sum()
        if np.linalg.norm(scatter - last) < 1e-9 * np.linalg.norm(last):
            return scatter
    raise RuntimeError("EM did not converge.")


def numpy_anmf(x, steering, scatter):
    filters = np.linalg.solve(
        scatter, np.concatenate([x[..., None], steering + 0 * x[..., None]], -1)
    )
    forms = np.einsum("bi,bij->bj", x.conj(), filters)
    gains = np.einsum("is,bis->bs", steering.conj(), filters[..., 1:]).real
    return (abs(forms[:, 1:]) ** 2 / gains / forms[:, :1].real).T


def numpy_omnibus(S, n):
    dates, p = S.shape[1:3]
    logdets = [np.linalg.slogdet(x)[1] for x in (S.mean(1), S)]
    statistic = 2 * n * (dates * logdets[0] - logdets[1].sum(1))
    scipy.stats.chi2.sf(statistic, (dates - 1) * p * p)
    return statistic


def structure_rows(device):
    for structure in Toeplitz(), Persymmetric(), Kronecker(4, 4), LowRank(2), Factor(2):
        truth = PARAMETERS[type(structure)](structure, 16, C128)[1]().detach()
        X = te.Elliptical(0 * truth[0], truth, STUDENT).sample((500, 40))
        for sets in (1, 500):
            data = X[:sets].to(device)
            yield Row(
                f"{structure}, {sets} × 40 × 16 complex128",
                lambda x=data, s=structure: te.fit_elliptical(x, STUDENT, 0, structure=s).scatter,
                {"RiemannianCG": lambda x=X[0], s=structure: descended(x, STUDENT, s)[None]},
                10,
                sets,
                1e-4,
            )


def rows(device):
    yield from structure_rows(device)
    for sets, count, p in (1, 120, 100), (50, 60, 100), (2000, 20, 16):
        X = vectors(sets, count, p, F64, device)
        some = X[:20].cpu().numpy()
        peers = {"scikit-learn LedoitWolf": lambda some=some: [LedoitWolf().fit(x) for x in some]}
        for family, rule in (
            (te.Gaussian(), "auto"),
            (te.Huber(), "auto"),
            (te.Huber(), "nonlinear"),
        ):
            yield Row(
                f'{type(family).__name__}, shrinkage="{rule}", {sets} × {count} × {p}',
                partial(te.fit_elliptical, X, family, shrinkage=rule),
                peers,
                2,
                sets / len(some),
                OTHER,
            )

    X = vectors(1, 252, 50, F64, device)[0]
    X = X.masked_fill(torch.rand_like(X) < 0.05, torch.nan)
    yield Row(
        "Student with 5% gaps, 252 × 50",
        lambda: te.fit_elliptical(X, STUDENT, nan_policy="omit").scatter,
        {"NumPy": partial(numpy_em, X.cpu().numpy())},
        2,
        agree=1e-6,
    )

    clutter = vectors(5000, 33, 16, C128, device)
    fit, steering = te.fit_elliptical(clutter[:, 1:], location=0), clutter[0, :16, None]
    arrays = (x.cpu().numpy() for x in (clutter[:, 0], steering[:, 0].T, fit.scatter))
    yield Row(
        "anmf, 5000 cells × 16 steering vectors × 16",
        lambda: te.detection.anmf(clutter[:, 0], steering, fit).statistic,
        {"batched NumPy": partial(numpy_anmf, *arrays)},
        2,
        agree=1e-9,
    )
    S = matrices(5000, 20, 3, 9, C128, device)
    yield Row(
        "omnibus_test, 5000 × 20 × 3 complex128",
        lambda: te.diagnostics.omnibus_test(S, 9).statistic,
        {"floor: NumPy, with no date of change": partial(numpy_omnibus, S.cpu().numpy(), 9)},
        2,
        agree=1e-9,
    )
    image = clutter.view(330, 500, 16)[:200, :200, :3].contiguous()
    yield Row(
        "fit_windows, Tyler, 9×9 with a guard of 5, 200 × 200 × 3",
        partial(te.fit_windows, image, 9, te.Tyler(), 0, guard=5),
        {"floor: no guard": partial(te.fit_windows, image, 9, te.Tyler(), 0)},
    )
