"""Run the examples on real data. Each prints its table and writes its picture."""

import argparse
import importlib
import warnings
from pathlib import Path

import torch
from real_data import DEFAULT_FOLDER
from reporting import add_output_argument

NAMES = (
    "classifiers",
    "transfer",
    "artefacts",
    "eeg",
    "polsar",
    "hyperspectral",
    "radar",
    "clutter",
    "portfolio",
    "forest",
    "batch_norm",
    "network",
    "domains",
    "robustness",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER, help="the data folder")
    add_output_argument(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no example is called {unknown.pop()}")
    warnings.simplefilter("ignore")  # The peers emit many.
    for name in arguments.names:
        torch.manual_seed(0)
        module = importlib.import_module(f"examples.{name}")
        print(f"{module.__doc__}\n")
        module.run(arguments.data, arguments.output)


if __name__ == "__main__":
    main()
