"""Pictures and tables, as the docs hold them."""

from pathlib import Path

import matplotlib.pyplot as plt

FIGURES = Path(__file__).resolve().parents[1] / "docs" / "figures"


def add_output_argument(parser):
    parser.add_argument("--output", type=Path, default=FIGURES, help="the folder for pictures")


def panels(rows, columns, width=4.2, height=3.4, **options):
    size = (width * columns, height * rows)
    return plt.subplots(rows, columns, figsize=size, layout="constrained", **options)


def save(figure, folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{name}.png", dpi=90)
    plt.close(figure)
    print(f"Wrote {folder / name}.png\n")


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
        print(f"| {' | '.join(texts)} |")
    print()
