"""The experiment of Collas and co-authors (2021), with our default and lighter tails added."""

import argparse

import torch
from reporting import add_output_argument, panels, print_table, save
from torch.distributions import Chi2, Gamma

import torch_ellip as te

COUNTS = (30, 60, 120, 300)
DEFAULT, JOINT, KNOWN = "compound, default", "Tyler, joint", "Tyler, location known"
PUBLISHED = "compound, published (ε = 0)"
ONE = torch.ones((), dtype=torch.float64)
TEXTURES = {
    "Gamma(0.1)": Gamma(0.1 * ONE, 0.1 * ONE).sample,
    "Gamma(1)": Gamma(ONE, ONE).sample,
    "Student, ν = 3": lambda shape: 3 / Chi2(3 * ONE).sample(shape),
    "constant": ONE.expand,
}
ESTIMATORS = {
    "sample mean and covariance": te.fit_elliptical,
    # With spiky textures many samples lie in one direction from the mean, so a few sets fail.
    "Tyler about the mean": lambda X: te.fit_elliptical(X, te.Tyler(), "mean", on_failure="mask"),
    JOINT: lambda X: te.fit_elliptical(X, te.Tyler()),
    KNOWN: lambda X: te.fit_elliptical(X, te.Tyler(), 0),
    PUBLISHED: lambda X: te.fit_compound_gaussian(X, 0),
    DEFAULT: te.fit_compound_gaussian,
}


def errors(shape, textures, sets, names):
    """Mean squared errors ``(counts, 2)`` of the location and the shape, for each estimator."""
    found = {name: [] for name in names}
    for count in COUNTS:
        X = te.CompoundGaussian(torch.zeros_like(shape[0]), shape, textures((sets, count))).sample()
        for name in names:
            fit = ESTIMATORS[name](X)
            if failures := int((~fit.converged).sum()):
                print(f"{name}, n = {count}: {failures} of {sets} sets have no estimate")
            misfit = te.manifolds.UnitDeterminant().projx(fit.scatter[fit.converged]) - shape
            parts = fit.location[fit.converged], misfit
            found[name].append([float(x.norm()) ** 2 / len(x) for x in parts])
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in found.items()}


def random_shape(p, dtype):
    return te.manifolds.UnitDeterminant().random(p, p, dtype=dtype).data


def relative(found, name):
    """The errors over those of Tyler's joint estimator, at the worst count."""
    return "{:.2f} / {:.2f}".format(*(found[name] / found[JOINT]).amax(0))


def draw(output):
    figure, axes = panels(2, len(TEXTURES), 3.2, 3, sharex=True)
    shape = random_shape(10, torch.complex128)
    for column, (title, textures) in zip(axes.T, TEXTURES.items()):
        for index, (name, values) in enumerate(errors(shape, textures, 200, ESTIMATORS).items()):
            style = {"color": "black" if name == DEFAULT else f"C{index}", "marker": "."}
            column[1].loglog(COUNTS, values[:, 1], label=name, **style)
            if name != KNOWN:
                column[0].loglog(COUNTS, values[:, 0], **style)
        # Tyler's shape about the mean is nearly singular for Gamma(0.1), and far off the scale.
        column[1].set_ylim(0.3, min(column[1].get_ylim()[1], 1e5))
        column[0].set_title(f"textures: {title}")
        column[1].set_xlabel("samples n")
        column[1].set_xticks(COUNTS, map(str, COUNTS))
        column[1].set_xticks([], minor=True)
    axes[0, 0].set_ylabel("location: mean squared error")
    axes[1, 0].set_ylabel("shape: mean squared error")
    figure.legend(*axes[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save(figure, output, "compound")


def tabulate():
    cases = {
        "complex, p = 10": random_shape(10, torch.complex128),
        "complex, p = 3": random_shape(3, torch.complex128),
        "real, p = 3": random_shape(3, torch.float64),
    }
    rows = []
    for title, textures in TEXTURES.items():
        found = [errors(x, textures, 1000, (JOINT, DEFAULT, PUBLISHED)) for x in cases.values()]
        for name, label in (DEFAULT, "default"), (PUBLISHED, "ε = 0"):
            rows.append([title, label, *(relative(x, name) for x in found)])
    print_table(["textures", "estimator", *cases], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="store_true", help="print errors relative to Tyler's")
    add_output_argument(parser)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.table:
        tabulate()
    else:
        draw(arguments.output)


if __name__ == "__main__":
    main()
