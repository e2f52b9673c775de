"""The real data that examples and benchmarks read, from the folder TORCH_ELLIP_DATA."""

import os
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_FOLDER = Path(os.environ.get("TORCH_ELLIP_DATA", ROOT.parent / "shared" / "data"))


def load(name, folder=DEFAULT_FOLDER):
    path = Path(folder) / name
    if not path.exists():
        raise SystemExit(f"{path} is missing. Name the data folder; see docs/examples.md.")
    return np.load(path)


def ssvep_splits(folder=DEFAULT_FOLDER, key="cov24"):
    """(train X, train y, test X, test y), for each subject and each order of its two recordings."""
    for subject in range(1, 7):
        data = load(f"ssvep/subject{subject:02}.npz", folder)
        X, y = data[key], np.unique(data["y"], return_inverse=True)[1]
        for recording in np.unique(data["session"]):
            train = data["session"] == recording
            yield X[train], y[train], X[~train], y[~train]


def polsar_split(folder=DEFAULT_FOLDER, seed=0):
    """100 random pixels of each class for training, and 5,000 others for testing."""
    data = load("polsar_sanfrancisco.npz", folder)
    X, y = data["T"].reshape(-1, 3, 3), data["y"].ravel().astype(int) - 1
    rng = np.random.default_rng(seed)
    train = np.concatenate([rng.choice(np.flatnonzero(y == k), 100, False) for k in range(5)])
    test = rng.choice(np.setdiff1d(np.flatnonzero(y >= 0), train), 5000, False)
    return X[train], y[train], X[test], y[test]


def emg_splits(folder=DEFAULT_FOLDER):
    """For each subject, the first session for training and the other two for testing."""
    data = load("myo_emg.npz", folder)
    X, y, later = data["X"].astype(float), data["y"].astype(int), data["session"] > 0
    X -= X.mean(-1, keepdims=True)
    C = X @ X.swapaxes(1, 2) / X.shape[-1]
    for own in data["subject"] == np.unique(data["subject"])[:, None]:
        yield C[own & ~later], y[own & ~later], C[own & later], y[own & later]
