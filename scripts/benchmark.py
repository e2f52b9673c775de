"""Time torch_ellip beside its peers, check that the answers agree, and print the ratios."""

import argparse
import importlib
import platform
import re
import warnings
from pathlib import Path

import torch
from benchmarks.harness import measure

GROUPS = ("fits", "geometry", "distributions", "layers", "models", "workflow", "few_samples")
HEADER = (
    "| what | ours, ms | fastest peer | ratio | target | difference | reads |\n"
    "| --- | --: | --- | --: | --: | --: | --: |"
)


def figure(value, form):
    return "" if value is None else format(value, form)


def line(result):
    missed = result["target"] is not None and result["ratio"] < result["target"]
    cells = [
        result["name"],
        f"{result['ours'] * 1e3:.2f}",
        result["peer"],
        f"{result['ratio']:.2f}",
        figure(result["target"], ".3g") + " **missed**" * missed,
        result["difference"] + " **does not count**" * (not result["agrees"]),
        figure(result["reads"], ".0f"),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--output", type=Path, help="also write the table, sorted by ratio, there")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # The peers emit many. The harness still sees them.

    device = arguments.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"torch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads\n\n{HEADER}")
    results = []
    for group in arguments.groups:
        torch.manual_seed(0)
        for row in importlib.import_module(f"benchmarks.{group}").rows(device):
            if re.search(arguments.only, row.name):
                results.append(measure(row))
                print(line(results[-1]), flush=True)
    if arguments.output:
        results.sort(key=lambda result: (result["target"] is None, result["ratio"]))
        arguments.output.write_text("\n".join([HEADER, *map(line, results), ""]))
    if not all(result["agrees"] for result in results):
        raise SystemExit("Some peers differ or did not converge, so those ratios mean nothing.")


if __name__ == "__main__":
    main()
