"""Print the benchmark's headline rows, and draw them, from a page that holds its table."""

import argparse
from pathlib import Path

from reporting import FIGURES, add_output_argument, panels, print_table, save

# What to call each row, and the benchmark's name for it. Its fastest library is the peer.
HEADLINES = {
    "compound Gaussian, 200 sets": "fit_compound_gaussian auto, 200 × 100 × 10 complex128",
    "Tyler's estimator, 20,000 radar windows": "Tyler, 20000 × 49 × 3 complex128",
    "Tyler's estimator, 500 sets of 22 channels": "Tyler, 500 × 256 × 22 float64",
    "t-Wishart centres, 200 sets of 16×16": "fit_wishart auto, 200 × 300 × 16",
    "a t-Wishart centre, one set of 16×16": "fit_wishart auto, 1 × 300 × 16",
    "distances, 256 pairs of 22×22": "dist, 256 × 22",
    "logm with backward, 256 of 22×22": "logm with backward, 256 × 22",
    "robust centres, 200 sets of 8×8": "fit_center, 200 × 30 × 8",
    "clustering 100,000 radar pixels": "mixture, 100,000 × 3 complex, 8 classes",
    "TangentSpace, 100 of 22×22": "TangentSpace fit_transform, 100 × 22 float64",
    "a network's step, 256 of 22×22": "network with batch norm, (256, 22, 16)",
    "fitting the classifier to SSVEP": "CovarianceClassifier fit, SSVEP",
}
NUMPY = "batched NumPy"


def headlines(page):
    lines = [line.strip("| ").split(" | ") for line in page.read_text("utf-8").splitlines()]
    for task, name in HEADLINES.items():
        rows = [cells for cells in lines if cells[0] == name]
        _, time, peer, ratio, *rest = next(cells for cells in rows if cells[2] != NUMPY)
        by_hand = next((float(cells[3]) for cells in rows if cells[2] == NUMPY), None)
        mark = " †" * ("algorithms differ" in " ".join(rest))
        yield task + mark, float(time), peer.split()[0], float(ratio), by_hand


def rounded(x):
    return "" if x is None else f"{x:,.0f}" if x >= 9.95 else f"{x:#.2g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=FIGURES.parent / "performance.md")
    add_output_argument(parser)
    arguments = parser.parse_args()
    rows = sorted(headlines(arguments.page), key=lambda row: -row[3])
    print_table(
        ["task", "ours, ms", "peer", "times as fast", f"against {NUMPY}"],
        [[task, rounded(time), peer, *map(rounded, ratios)] for task, time, peer, *ratios in rows],
    )
    figure, axes = panels(1, 1, 9, 4.4)
    tasks, _, peers, ratios, _ = zip(*reversed(rows))
    colours = ["C0" if ratio > 1 else "C3" for ratio in ratios]
    bars = axes.barh(tasks, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for bar, peer, ratio in zip(bars, peers, ratios):
        place = 1.1 * max(ratio, 1), bar.get_center()[1]
        axes.text(*place, f"{rounded(ratio)}× {peer}", va="center")
    axes.set(xscale="log", xlim=(0.2, 30 * max(ratios)))
    axes.set(xlabel="times as fast as the peer, on two CPU cores († different algorithms)")
    save(figure, arguments.output, "speed")


if __name__ == "__main__":
    main()
