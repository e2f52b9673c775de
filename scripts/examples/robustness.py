"""Robustness: each centre, classifier and network under each kind of harm."""

from functools import partial

import numpy as np
import torch
from pyriemann.classification import MDM, TSClassifier
from pyriemann.geometry.mean import mean_riemann
from real_data import emg_splits, ssvep_splits
from reporting import panels, print_table, save

import torch_ellip as te
from torch_ellip.sklearn import WishartDiscriminantAnalysis

from .comparison import fresh
from .network import peer_network, trained

HARMS = ("loud", "quiet", "source", "dead")
COLUMNS = ["clean", *(f"{side}: {harm}" for side in ("training", "test") for harm in HARMS)]
TRAINING_SHARE = 0.1
MANIFOLD = te.manifolds.PositiveDefinite()


def harmed(X, harm, share=1.0):
    """100 times the power, a hundredth, a source of 3 times the trace, or one channel at 1e-3."""
    X, p = X.clone(), X.shape[-1]
    chosen = torch.randperm(len(X))[: max(1, round(share * len(X)))]
    if harm == "source":
        pattern = torch.nn.functional.normalize(torch.randn(len(chosen), p, 1, dtype=X.dtype))
        X[chosen] += 3 * X[chosen].diagonal(0, 1, 2).sum(-1)[:, None, None] * pattern * pattern.mT
    elif harm == "dead":
        gains = torch.ones(p, dtype=X.dtype).index_fill(0, torch.randint(p, (1,)), 1e-3)
        X[chosen] *= gains * gains[:, None]
    else:
        X[chosen] *= 100 if harm == "loud" else 0.01
    return X


def likelihood_center(family, X):
    fit = te.fit_wishart(X, None, family)
    return fit.n * fit.center


def batch_norm_center(X):
    layer = te.nn.WishartBatchNorm(X.shape[-1], dtype=X.dtype)
    layer(X)
    return layer.running_center


CENTERS = {
    "`fit_center`, `WishartPool`": lambda X: te.fit_center(X).center,
    "`WishartBatchNorm`": batch_norm_center,
    "`fit_wishart`, `BetaPrime()`": partial(likelihood_center, te.BetaPrime()),
    "`fit_wishart`, `StudentT()`": partial(likelihood_center, te.StudentT()),
    "pyriemann `mean_riemann`": lambda X: torch.from_numpy(mean_riemann(X.numpy())),
    "arithmetic mean": lambda X: X.mean(0),
}


def classifier(make, X, y):
    model = fresh(make).fit(X.numpy(), y.numpy())
    return lambda test: torch.from_numpy(model.predict(test.numpy()))


def network(make, X, y):
    # spd_learn's threshold is absolute, so all get data of unit scale.
    unit, p = X.diagonal(0, 1, 2).median(), X.shape[-1]
    model = trained(make([p, min(p, 16)], int(y.max()) + 1), (X / unit).float(), y)
    return lambda test: model((test / unit).float()).argmax(-1)


MODELS = {
    "`WishartDiscriminantAnalysis`": partial(classifier, WishartDiscriminantAnalysis),
    "the same, `family=StudentT()`": partial(
        classifier, partial(WishartDiscriminantAnalysis, family=te.StudentT())
    ),
    "pyriemann `MDM`": partial(classifier, MDM),
    "pyriemann `TSClassifier`": partial(classifier, TSClassifier),
    "`SPDNet`": partial(network, te.nn.SPDNet),
    "`WishartDiscriminant`": partial(
        network, lambda sizes, k: te.nn.WishartDiscriminant(sizes[0], k)
    ),
    "spd_learn's network": partial(network, peer_network),
}


def cases(split):
    X, y, test, truth = map(torch.as_tensor, split)
    X, test = X.double(), test.double()
    spoiled = [harmed(X, harm, TRAINING_SHARE) for harm in HARMS]
    return X, y, spoiled, [test, *(harmed(test, harm) for harm in HARMS)], truth


def accuracies(fit, X, y, spoiled, tests, truth):
    clean = fit(X, y)
    found = [clean(tests[0]), *(fit(x, y)(tests[0]) for x in spoiled), *map(clean, tests[1:])]
    return [float((labels == truth).double().mean()) for labels in found]


def moves(center, X, y, spoiled, tests, truth):
    return [float(MANIFOLD.dist(center(X), center(x))) for x in spoiled]


def draw(ax, title, names, table, columns, **colors):
    ax.imshow(table, aspect="auto", **colors)
    for (i, j), value in np.ndenumerate(table):
        ax.text(j, i, f"{value:.2f}", ha="center", va="center", size=8)
    ax.set_xticks(range(len(columns)), [name.replace(" ", "\n") for name in columns], size=8)
    ax.set_yticks(range(len(names)), [name.replace("`", "") for name in names], size=8)
    ax.set_title(title, size=10)


def run(data, output):
    figure, axes = panels(2, 2, 6, 3, width_ratios=[1, 2.3])
    rows = []
    for pair, (name, splits) in zip(axes, (("EEG", ssvep_splits), ("EMG", emg_splits))):
        prepared = [cases(split) for split in splits(data)]
        moved, right = (
            np.array([np.mean([score(x, *case) for case in prepared], 0) for x in methods.values()])
            for score, methods in ((moves, CENTERS), (accuracies, MODELS))
        )
        for method, values in zip(CENTERS, moved):
            rows.append([f"{name}, distance", method, "", *(f"{x:.2f}" for x in values), *[""] * 4])
        for method, values in zip(MODELS, right):
            rows.append([f"{name}, accuracy", method, *(f"{x:.2f}" for x in values)])
        colors = {"cmap": "RdYlGn_r", "vmin": 0, "vmax": 3}
        draw(pair[0], f"{name}: distance moved", CENTERS, moved, COLUMNS[1:5], **colors)
        colors = {"cmap": "RdYlGn", "vmin": right.min(), "vmax": right.max()}
        draw(pair[1], f"{name}: accuracy", MODELS, right, COLUMNS, **colors)
    print_table(["data", "method", *COLUMNS], rows)
    save(figure, output, "robustness")
