"""Hyperspectral: second moments of 5×5 windows of 5 principal components of Indian Pines."""

import numpy as np
from real_data import load
from reporting import panels, save
from sklearn.decomposition import PCA
from sklearn.model_selection import StratifiedShuffleSplit

import torch_ellip as te

from .comparison import classify, cluster, draw_maps


def run(data, output):
    scene = load("indian_pines.npz", data)
    spectra, truth = scene["X"], scene["y"].astype(int)
    components = PCA(5, random_state=0).fit_transform(spectra.reshape(-1, spectra.shape[-1]))
    image = te.fit_windows(components.reshape(*truth.shape, -1), 5, location=0).scatter.numpy()

    X, y = image[truth > 0], truth[truth > 0] - 1
    draws = StratifiedShuffleSplit(5, train_size=0.1, random_state=0).split(X, y)
    classify([(X[train], y[train], X[test], y[test]) for train, test in draws])

    maps = {"labels": truth - 1} | cluster(image, truth, len(np.unique(y)))
    figure, axes = panels(1, len(maps), 3, 3.2)
    draw_maps(axes, maps)
    save(figure, output, "hyperspectral")
