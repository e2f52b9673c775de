"""Score our classifier and our clustering beside pyriemann's."""

import time

import numpy as np
from benchmarks.peers import one_start_kmeans
from pyriemann.classification import MDM, TSClassifier
from reporting import print_table
from sklearn.base import clone
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score, log_loss

from torch_ellip.sklearn import WishartDiscriminantAnalysis, WishartMixture

CLASSIFIERS = {
    "WishartDiscriminantAnalysis": WishartDiscriminantAnalysis,
    "pyriemann MDM": MDM,
    "pyriemann TSClassifier": TSClassifier,
}


def fresh(make):
    """Every TSClassifier shares one default regression, which the next fit would overwrite."""
    return clone(make())


def classify(splits, names=tuple(CLASSIFIERS)):
    """Print mean scores. Returns each classifier's (probabilities, labels) for each split."""
    outcomes, rows = {}, []
    for name in names:
        start = time.perf_counter()
        outcomes[name] = [
            (CLASSIFIERS[name]().fit(X, y).predict_proba(test), truth)
            for X, y, test, truth in splits
        ]
        seconds = (time.perf_counter() - start) / len(splits)
        scores = [
            [accuracy(odds, truth), odds.max(1).mean(), loss(odds, truth)]
            for odds, truth in outcomes[name]
        ]
        rows.append([name, *np.mean(scores, 0), seconds])
    print_table(["classifier", "accuracy", "mean confidence", "log-loss", "seconds"], rows)
    return outcomes


def accuracy(probabilities, truth):
    return np.mean(probabilities.argmax(1) == truth)


def loss(probabilities, truth):
    return log_loss(truth, probabilities, labels=np.arange(probabilities.shape[1]))


def cluster(image, truth, count):
    """Print agreement with the labelled pixels, those of ``truth`` > 0. Returns the label maps."""
    matrices, known = image.reshape(-1, *image.shape[2:]), truth.ravel() > 0
    models = {
        "WishartMixture": WishartMixture(count, random_state=0),
        "WishartMixture, hard": WishartMixture(count, hard=True, random_state=0),
        "pyriemann Kmeans, one start": one_start_kmeans(count),
    }
    maps, rows = {}, []
    for name, model in models.items():
        start = time.perf_counter()
        labels = model.fit(matrices).labels_
        seconds = time.perf_counter() - start
        pair = truth.ravel()[known], labels[known]
        rows.append([name, adjusted_rand_score(*pair), adjusted_mutual_info_score(*pair), seconds])
        maps[name] = labels.reshape(truth.shape)
    print_table(["clustering", "adjusted Rand", "adjusted mutual information", "seconds"], rows)
    return maps


def draw_maps(axes, maps):
    """Negative labels stay blank."""
    for ax, (title, labels) in zip(axes, maps.items(), strict=True):
        shown = np.ma.masked_less(labels, 0)
        ax.imshow(shown, cmap="tab20", vmin=0, vmax=19, interpolation="nearest")
        ax.set(title=title, xticks=[], yticks=[])
