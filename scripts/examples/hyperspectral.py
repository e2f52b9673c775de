"""Hyperspectral: second moments of 5×5 windows of 5 principal components of Indian Pines."""

from real_data import pines_image, pines_split
from reporting import panels, save

from .comparison import classify, cluster, draw_maps


def run(data, output):
    classify([pines_split(data, seed) for seed in range(5)])

    image, truth = pines_image(data)
    maps = {"labels": truth - 1} | cluster(image, truth, truth.max())
    figure, axes = panels(1, len(maps), 3, 3.2)
    draw_maps(axes, maps)
    save(figure, output, "hyperspectral")
