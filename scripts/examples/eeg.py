"""EEG: train on one SSVEP recording of a subject, and test on the other."""

import numpy as np
from real_data import ssvep_splits
from reporting import panels, save
from sklearn.calibration import calibration_curve

from .comparison import accuracy, classify


def run(data, output):
    print("8 broadband channels\n")
    classify(list(ssvep_splits(data, "cov8")))
    print("24 filter-bank channels\n")
    outcomes = classify(list(ssvep_splits(data)))

    figure, (subjects, calibration) = panels(1, 2, 4.6)
    for index, (name, results) in enumerate(outcomes.items()):
        scores = np.reshape([accuracy(*result) for result in results], (-1, 2)).mean(1)
        subjects.bar(np.arange(len(scores)) + 0.73 + 0.27 * index, scores, 0.27, label=name)
        odds, truth = map(np.concatenate, zip(*results))
        right, confidence = calibration_curve(
            odds.argmax(1) == truth, odds.max(1), n_bins=6, strategy="quantile"
        )
        calibration.plot(confidence, right, "o-")
    calibration.axline((0.5, 0.5), slope=1, color="black", linewidth=0.8)
    subjects.set(xlabel="subject", ylabel="accuracy")
    calibration.set(xlabel="confidence", ylabel="share correct")
    figure.legend(loc="outside lower center", ncols=3)
    save(figure, output, "eeg")
