"""Run the pages of the manual that draw a picture, and save it where they show it."""

import argparse
import re

import matplotlib.pyplot as plt
from reporting import FIGURES, add_output_argument, save

PAGES = ("recordings", "radar", "few-samples", "training")


def snippets(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S)


def run_page(path):
    """Run a page's Python blocks in order, and return the names that they set."""
    namespace = {}
    for snippet in snippets(path):
        exec(compile(snippet, path.name, "exec"), namespace)
    return namespace


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_output_argument(parser)
    folder = parser.parse_args().output
    for name in PAGES:
        run_page(FIGURES.parent / f"{name}.md")
        save(plt.gcf(), folder, f"page-{name}")


if __name__ == "__main__":
    main()
