"""Figures 1 and 2 of Ayadi, Bouchard and Pascal (2023), with the Cramér-Rao bound."""

import argparse

import torch
from reporting import add_output_argument, panels, print_table, save

import torch_ellip as te

N, P, SETS = 100, 16, 200
COUNTS = (30, 70, 100, 300, 500)
FIGURES = {
    "wishart_student": (te.StudentT(5), te.StudentT(100)),
    "wishart_kotz": (te.Kotz(1, 1, 0.5), te.Kotz(5, 1, 0.55)),
}


def experiment(center, family):
    """Fisher distances ``(counts, sets)`` for each estimator, and the bound for each count."""
    law = te.EllipticalWishart(N, center, family)
    manifold = te.manifolds.EllipticalWishartManifold(N, family)
    robust, plain, bounds = [], [], []
    for count in COUNTS:
        S = law.sample((SETS, count))
        fit = te.fit_wishart(S, N, family)
        robust.append(manifold.dist(center, fit.center))
        plain.append(manifold.dist(center, S.mean(-3) / N))
        bounds.append(te.diagnostics.cramer_rao_bound(fit)[0].sqrt())
    return {"Wishart estimate": torch.stack(plain), "MLE": torch.stack(robust)}, bounds


def draw(ax, family, distances, bounds):
    for label, values in distances.items():
        low, median, high = values.quantile(values.new_tensor([0.05, 0.5, 0.95]), 1)
        ax.plot(COUNTS, median, "o-", label=label)
        ax.fill_between(COUNTS, low, high, alpha=0.25)
    ax.plot(COUNTS, bounds, "k--", label="Cramér-Rao bound")
    ax.set(xscale="log", yscale="log", xlabel="matrices K", ylabel="Fisher distance", title=family)
    ax.set_xticks(COUNTS, map(str, COUNTS))
    ax.set_xticks([], minor=True)
    ax.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_output_argument(parser)
    output = parser.parse_args().output
    torch.manual_seed(0)
    center = te.manifolds.PositiveDefinite().random(P, P, dtype=torch.float64).data
    rows = []
    for name, families in FIGURES.items():
        figure, axes = panels(1, 2)
        for ax, family in zip(axes, families):
            distances, bounds = experiment(center, family)
            draw(ax, family, distances, bounds)
            means = (COUNTS[-1] * values[-1].square().mean() for values in distances.values())
            rows.append([family, *(f"{mean:.1f}" for mean in means)])
        save(figure, output, name)
    print(f"Mean K·distance² at K = {COUNTS[-1]}. The bound is {P * (P + 1) // 2}.\n")
    print_table(["family", *distances], rows)


if __name__ == "__main__":
    main()
