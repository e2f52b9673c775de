"""Classifiers: five data sets, clean and with a source in each test matrix."""

import numpy as np
import real_data
from pyriemann.classification import MDM, TSClassifier
from reporting import panels, print_table, save

from torch_ellip.sklearn import CovarianceClassifier, WishartDiscriminantAnalysis

from .comparison import accuracy, fresh, loss

SOURCES = 0.0, 0.1, 3.0
CLASSIFIERS = CovarianceClassifier, WishartDiscriminantAnalysis, MDM, TSClassifier


def with_source(X, power, rng, share=1.0):
    """Add to this share of the matrices one random source, of ``power`` times their trace."""
    pattern = rng.normal(size=(*X.shape[:2], 1))
    pattern = pattern + 1j * rng.normal(size=pattern.shape) if np.iscomplexobj(X) else pattern
    pattern /= np.linalg.norm(pattern, axis=1, keepdims=True)
    sizes = power * np.trace(X, axis1=1, axis2=2).real * (rng.random(len(X)) < share)
    return X + sizes[:, None, None] * pattern * pattern.conj().swapaxes(1, 2)


def data_sets(data):
    """Each set's splits. The classifier's constants were chosen on the first half."""
    imagery = list(real_data.imagery_splits(data))
    return {
        "SSVEP": list(real_data.ssvep_splits(data)),
        "motor imagery": [imagery[k] for k in (0, 3, 1, 4, 2, 5)],
        "EMG": list(real_data.emg_splits(data)),
        "PolSAR": [real_data.polsar_split(data, seed) for seed in range(4)],
        "Indian Pines": [real_data.pines_split(data, seed) for seed in range(4)],
    }


def scores(make, split, seed):
    rng, (X, y, test, truth) = np.random.default_rng(seed), split
    X = X.astype(np.result_type(X, float))
    clean, dirty = (fresh(make).fit(x, y) for x in (X, with_source(X, 100, rng, 0.1)))
    odds = [clean.predict_proba(with_source(test, power, rng)) for power in SOURCES]
    spoiled = accuracy(dirty.predict_proba(test), truth)
    return [*(accuracy(x, truth) for x in odds), spoiled, loss(odds[0], truth)]


def run(data, output):
    sets, rows = data_sets(data), []
    figure, axes = panels(1, len(sets), 2.4, sharey=True)
    for ax, (name, splits) in zip(axes, sets.items()):
        for index, make in enumerate(CLASSIFIERS):
            if make is TSClassifier and np.iscomplexobj(splits[0][0]):
                continue  # It takes no complex matrices.
            found = np.array([scores(make, split, seed) for seed, split in enumerate(splits)])
            rows.append([name, make.__name__, *found.mean(0), found[len(found) // 2 :, 0].mean()])
            ax.plot(found.mean(0)[:3], "o-", color=f"C{index}", label=make.__name__)
        ax.set_xticks(range(3), SOURCES)
        ax.set(title=name, xlabel="source over trace")
    axes[0].set(ylabel="accuracy")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    columns = "clean", "source 0.1", "source 3", "dirty training", "log-loss", "clean, second half"
    print_table(["data", "classifier", *columns], rows)
    save(figure, output, "classifiers")
