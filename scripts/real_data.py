"""The real data that examples and benchmarks read, from the folder TORCH_ELLIP_DATA."""

import os
from pathlib import Path

import numpy as np
from scipy.signal import butter, sosfiltfilt
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split

import torch_ellip as te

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


def imagery_splits(folder=DEFAULT_FOLDER):
    """For each subject, each half of its trials for training and the other for testing."""
    data = load("motor_imagery.npz", folder)
    C, y = data["C"].astype(float), np.unique(data["y"], return_inverse=True)[1]
    for half in np.unique(data["half"]):
        for own in data["subject"] == np.unique(data["subject"])[:, None]:
            train, test = own & (data["half"] == half), own & (data["half"] != half)
            yield C[train], y[train], C[test], y[test]


def pines_image(folder=DEFAULT_FOLDER):
    """Second moments of 5×5 windows of 5 principal components, and labels with 0 for none."""
    scene = load("indian_pines.npz", folder)
    spectra, truth = scene["X"], scene["y"].astype(int)
    components = PCA(5, random_state=0).fit_transform(spectra.reshape(-1, spectra.shape[-1]))
    return te.fit_windows(
        components.reshape(*truth.shape, -1), 5, location=0
    ).scatter.numpy(), truth


def pines_split(folder=DEFAULT_FOLDER, seed=0):
    """A tenth of each class for training, and the rest for testing."""
    image, truth = pines_image(folder)
    X, y = image[truth > 0], truth[truth > 0] - 1
    X, test, y, truth = train_test_split(X, y, train_size=0.1, random_state=seed, stratify=y)
    return X, y, test, truth


def ssvep_recordings(folder=DEFAULT_FOLDER, key="cov24"):
    """All the trials, with each one's class, subject and recording."""
    files = [load(f"ssvep/subject{subject:02}.npz", folder) for subject in range(1, 7)]
    X, y, sessions = (np.concatenate([x[name] for x in files]) for name in (key, "y", "session"))
    y, sessions = (np.unique(x, return_inverse=True)[1] for x in (y, sessions))
    subjects = np.repeat(np.arange(len(files)), [len(x["y"]) for x in files])
    return X, y, subjects, subjects * (sessions.max() + 1) + sessions


def ssvep_epochs(folder=DEFAULT_FOLDER):
    """The trials of ``ssvep_recordings`` as signals: 8 to 45 Hz, 2 to 5 s, at 128 Hz."""
    X = np.concatenate([load(f"ssvep/subject{k:02}.npz", folder)["X"] for k in range(1, 7)])
    band = butter(4, (8, 45), "bandpass", fs=256, output="sos")
    return sosfiltfilt(band, X.astype(float))[..., 512::2].copy()
