"""Transfer: train on five SSVEP subjects and test on the sixth, with each recording re-centred."""

import itertools

import numpy as np
from pyriemann.classification import MDM
from pyriemann.transfer import TLCenter, encode_domains
from real_data import ssvep_recordings
from reporting import print_table

from torch_ellip.sklearn import CovarianceClassifier, Recenter


def with_artefacts(X, recordings, kind, seed):
    """Three trials of each recording are loud, or hold its blink. Also which are not."""
    X, clean, rng = X.copy(), np.ones(len(X), bool), np.random.default_rng(seed)
    for recording in np.unique(recordings) if kind != "clean" else ():
        rows = rng.choice(np.flatnonzero(recordings == recording), 3, replace=False)
        pattern, clean[rows] = rng.normal(size=X.shape[-1]), False
        blink = np.outer(pattern, pattern) / (pattern @ pattern)
        powers = np.trace(X[rows], axis1=1, axis2=2)[:, None, None]
        X[rows] += 10 ** rng.uniform(1, 4) * (X[rows] if kind == "loud" else powers * blink)
    return X, clean


def by_pyriemann(X, domains):
    names = domains.astype(str)
    return TLCenter(names[0]).fit_transform(*encode_domains(X, np.zeros(len(X), int), names))


CENTRINGS = {
    "none": lambda X, domains: X,
    "Recenter": lambda X, domains: Recenter().fit_transform(X, domains=domains),
    "pyriemann TLCenter": by_pyriemann,
}


def accuracy(make, X, y, subjects, clean):
    """On the clean trials of each subject in turn."""
    return np.mean(
        [
            make().fit(X[~own], y[~own]).score(X[own & clean], y[own & clean])
            for own in subjects == np.unique(subjects)[:, None]
        ]
    )


def run(data, output):
    (X, y, subjects, recordings), rows = ssvep_recordings(data), []
    kinds = {"clean": 1, "loud": 4, "blink": 4}
    cases = [
        [with_artefacts(X.astype(float), recordings, kind, seed) for seed in range(draws)]
        for kind, draws in kinds.items()
    ]
    for (name, centred), make in itertools.product(CENTRINGS.items(), (CovarianceClassifier, MDM)):
        found = [
            np.mean([accuracy(make, centred(x, recordings), y, subjects, ok) for x, ok in case])
            for case in cases
        ]
        rows.append([name, make.__name__, *found])
    print_table(["re-centring", "classifier", "clean", "10% loud", "10% blinks"], rows)
