"""PolSAR: classify and segment the complex 3×3 coherency matrices of San Francisco."""

from real_data import load, polsar_split
from reporting import panels, save

from torch_ellip.sklearn import WishartDiscriminantAnalysis

from .comparison import classify, cluster, draw_maps


def run(data, output):
    # TSClassifier's tangent vectors are complex here, which its logistic regression refuses.
    splits = [polsar_split(data, seed) for seed in range(5)]
    classify(splits, ("WishartDiscriminantAnalysis", "pyriemann MDM"))

    scene = load("polsar_sanfrancisco.npz", data)
    image, truth = scene["T"], scene["y"].astype(int)
    classifier = WishartDiscriminantAnalysis().fit(*splits[0][:2])
    classes = classifier.predict(image.reshape(-1, 3, 3)).reshape(truth.shape)
    maps = {"labels": truth - 1, "classified from 500 pixels": classes} | cluster(image, truth, 5)
    del maps["WishartMixture, hard"]
    figure, axes = panels(1, len(maps), 3, 2.9)
    draw_maps(axes, {title: 2 * labels for title, labels in maps.items()})
    save(figure, output, "polsar")
