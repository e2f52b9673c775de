"""Time and peak memory of the fits, at the benchmark's sizes and at ten times those (Linux)."""

import multiprocessing
import re
import time
from functools import partial
from pathlib import Path

import torch
from benchmarks.inputs import C64, C128, F64, STUDENT, matrices, vectors
from reporting import print_table

import torch_ellip as te

WISHART = partial(te.fit_wishart, n=100, family=STUDENT)
TYLER = partial(te.fit_elliptical, family=te.Tyler(), location=0)
WINDOWS = partial(te.fit_windows, size=7, family=te.Tyler(), location=0)
# A name, the fit, a maker of its data, the sizes of its first two axes, and the axis that grows.
CASES = [
    ("fit_wishart, p = 16", WISHART, partial(matrices, p=16, n=100, dtype=F64), (200, 300), 0),
    ("fit_wishart, p = 64", WISHART, partial(matrices, p=64, n=100, dtype=F64), (1, 2000), 1),
    ("Tyler, p = 22", TYLER, partial(vectors, p=22, dtype=F64), (500, 256), 0),
    ("Tyler, p = 64", TYLER, partial(vectors, p=64, dtype=F64), (1, 100_000), 1),
    (
        "compound, p = 10",
        te.fit_compound_gaussian,
        partial(vectors, p=10, dtype=C128),
        (200, 100),
        0,
    ),
    ("fit_windows, 7×7, p = 3", WINDOWS, partial(vectors, p=3, dtype=C64), (200, 2000), 0),
]


def resident_megabytes(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(fit, make, shape):
    torch.manual_seed(0)
    fit(make(8, 300, device="cpu"))
    data = make(*shape, device="cpu")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident_megabytes("VmRSS"), time.perf_counter()
    result = fit(data)
    seconds, peak = time.perf_counter() - start, resident_megabytes("VmHWM") - before
    output = sum(x.nbytes for x in vars(result).values() if isinstance(x, torch.Tensor))
    return [seconds, *(round(x) for x in (data.nbytes / 2**20, output / 2**20, peak))]


def main():
    rows = []
    # A process for each, so that none reuses memory that another has freed.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, fit, make, sizes, axis in CASES:
            for factor in (1, 10):
                shape = [size * factor if i == axis else size for i, size in enumerate(sizes)]
                figures = pool.apply(measure, (fit, make, shape))
                rows.append([name, "{:,} × {:,}".format(*shape), *figures])
    print_table(["what", "size", "seconds", "input, MiB", "result, MiB", "peak beyond input"], rows)


if __name__ == "__main__":
    main()
