"""Radar: each pixel's distance from the clutter in its own 7×7 window."""

from real_data import load
from reporting import panels, print_table, save

import torch_ellip as te

REFLECTOR = (50, 25)


def run(data, output):
    image = load("polsar_slc_riobranco.npz", data)["S"]
    families = {"sample covariance": te.Gaussian(), "Tyler": te.Tyler()}
    figure, axes = panels(1, 2, 3.2, 4.6)
    maps = {
        name: te.fit_windows(image, 7, family, location=0).mahalanobis
        for name, family in families.items()
    }
    rows, top = [], max(distances.max() for distances in maps.values())
    for ax, (name, distances) in zip(axes, maps.items()):
        picture = ax.imshow(distances, vmin=0, vmax=top, cmap="magma")
        ax.set_title(name)
        elsewhere = distances.clone()
        elsewhere[tuple(slice(i - 3, i + 4) for i in REFLECTOR)] = 0
        figures = distances[REFLECTOR], elsewhere.max(), distances.median()
        rows.append([name, *(f"{value:.1f}" for value in figures)])
    figure.colorbar(picture, ax=axes, label="squared Mahalanobis distance")
    print_table(["scatter", "reflector", "largest outside its window", "median"], rows)
    save(figure, output, "radar")
