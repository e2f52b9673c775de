"""Artefacts: hits on real EEG windows with added bursts, at equal false alarms."""

import numpy as np
import scipy.signal
from pyriemann.artifact_detection import Potato
from real_data import load
from reporting import panels, print_table, save
from sklearn.metrics import roc_curve

from torch_ellip.sklearn import ArtefactDetector, Covariances

RATE, WINDOW, BURST = 256, 256, 64
POWERS = 0.1, 0.3, 1.0
BAND = scipy.signal.butter(4, (1, 43), "bandpass", fs=RATE, output="sos")
COVARIANCES = Covariances("gaussian")


def with_bursts(windows, power, rng):
    """Add to each window a quarter second of noise in one pattern, at this share of its energy."""
    count, channels, _ = windows.shape
    times = np.arange(WINDOW) - rng.integers(WINDOW - BURST, size=(count, 1, 1))
    course = rng.normal(size=times.shape) * ((times >= 0) & (times < BURST))
    bursts = rng.normal(size=(count, channels, 1)) * course
    energies = [np.square(x).sum((1, 2), keepdims=True) for x in (windows, bursts)]
    return windows + bursts * np.sqrt(power * energies[0] / energies[1])


def recordings(data, rng):
    """For each recording, the one-second windows of half its trials, and those of the others."""
    for subject in range(1, 7):
        own = load(f"ssvep/subject{subject:02}.npz", data)
        filtered = scipy.signal.sosfiltfilt(BAND, own["X"].astype(float))
        for session in np.unique(own["session"]):
            halves = np.split(rng.permutation(filtered[own["session"] == session]), 2)
            yield [np.concatenate(np.split(x, x.shape[-1] // WINDOW, -1)) for x in halves]


def scores_of_both(train, tests):
    """Each detector's scores, high for artefacts, and its verdicts on the first test set."""
    ours, potato = ArtefactDetector().fit(train), Potato().fit(train)
    return {
        "ArtefactDetector": ([-ours.score_samples(x) for x in tests], ours.predict(tests[0]) < 0),
        "pyriemann Potato": ([potato.transform(x) for x in tests], potato.predict(tests[0]) < 1),
    }


def hits(clean, dirty, rates):
    alarms, found, _ = roc_curve(np.repeat([0, 1], len(clean)), np.concatenate([clean, dirty]))
    return found[np.searchsorted(alarms, rates, "right") - 1]


def run(data, output):
    rng, rates, rows = np.random.default_rng(0), np.arange(1, 21) / 80, []
    figure, axes = panels(1, 2)
    for ax, share in zip(axes, (0, 0.1)):
        found = []
        for train, test in recordings(data, rng):
            spoiled = rng.random((len(train), 1, 1)) < share
            train = np.where(spoiled, with_bursts(train, 3.0, rng), train)
            tests = [test, *(with_bursts(test, power, rng) for power in POWERS)]
            found.append(
                scores_of_both(COVARIANCES.transform(train), [*map(COVARIANCES.transform, tests)])
            )
        for name in found[0]:
            scores, alarms = zip(*(x[name] for x in found))
            curves = np.mean([[hits(x[0], y, rates) for y in x[1:]] for x in scores], 0)
            rows.append([f"{share:.0%}", name, np.mean(alarms), *curves[:, 0], *curves[:, 3]])
            ax.plot(rates, curves[0], label=name)
        ax.set(title=f"{share:.0%} of training has bursts", xlabel="false alarms", ylabel="hits")
    axes[0].legend()
    columns = [f"hits at {rate}, power {x}" for rate in ("1.25%", "5%") for x in POWERS]
    print_table(["dirty training", "detector", "default's alarms", *columns], rows)
    save(figure, output, "artefacts")
