"""Find the robust centre and the outliers of simulated matrices, or of your own."""

import argparse
from pathlib import Path

import numpy as np
import torch

import torch_ellip as te

SHOWN = 5
SIMULATED_N = 20


def simulated():
    torch.manual_seed(0)
    center = te.manifolds.PositiveDefinite().random(8, 8, dtype=torch.float64).data
    print(f"300 simulated t-Wishart matrices of 8×8, with n = {SIMULATED_N} and ν = 3\n")
    return te.EllipticalWishart(SIMULATED_N, center, te.StudentT(3)).sample((300,)).numpy(), center


def read(path, key):
    loaded = np.load(path)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        return chosen_array(path, loaded, key)


def chosen_array(path, loaded, key):
    if key is None:
        shapes = {name: loaded[name].shape for name in loaded}
        stacks = [
            name for name, shape in shapes.items() if len(shape) > 2 and shape[-1] == shape[-2]
        ]
        if not stacks:
            raise ValueError(f"{path} holds no stack of square matrices; its arrays are {shapes}.")
        key = max(stacks, key=lambda name: np.prod(shapes[name]))
        print(f"Reading {key!r}, the largest of {stacks}; --key chooses another.\n")
    if key not in loaded:
        raise ValueError(f"{path} has no array {key!r}. Its arrays are {list(loaded)}.")
    return loaded[key]


def report(matrices, n, nu, means=False, truth=None):
    if matrices.ndim < 3 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"The array must be (..., K, p, p), matrices last; got {matrices.shape}.")
    places = matrices.shape[:-2]
    S = matrices.reshape(-1, *matrices.shape[-2:])
    robust = te.fit_center(S)
    print(robust)
    with np.printoptions(precision=3, threshold=64, edgeitems=3, linewidth=100):
        print(f"\ncentre\n{robust.center.numpy()}")

    print("\nmost unusual (the typical size is 1)")
    p_values = te.diagnostics.outlier_p_values(S, robust)
    for index in p_values.argsort()[:SHOWN]:
        place = [int(i) for i in np.unravel_index(int(index), places)]
        print(f"  {place!s:12} size {robust.sizes[index]:.3g}, p = {p_values[index]:.2g}")
    print(
        f"{int((p_values < 0.001).sum())} of {len(S)} are outliers in size or shape, at p < 0.001"
    )

    if means:
        S = S * float(n or te.fit_wishart(S, None, te.BetaPrime()).n)
    families = {
        "beta prime": te.BetaPrime(),
        "t-Wishart": te.StudentT(nu),
        "Wishart": te.Gaussian(),
    }
    fits = {name: te.fit_wishart(S, n, family) for name, family in families.items()}
    print("\nmean log-likelihood of three laws")
    for name, fit in fits.items():
        try:
            value = f"{fit.distribution().log_prob(S).mean():.2f}"
        except te.InputError:
            value = "none: singular matrices, or n ≤ p − 1, have no density"
        print(f"  {name:10} {value}   (n = {fit.n:.4g})")
    if truth is not None:
        print("\ndistance from each law's centre to the true one")
        for name, fit in fits.items():
            print(f"  {name:10} {te.manifolds.PositiveDefinite().dist(truth, fit.center):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .npy or .npz of (..., p, p) matrices")
    parser.add_argument("--key", help="the array of a .npz; by default its largest stack")
    parser.add_argument("-n", "--n", type=float, help="degrees of freedom; estimated by default")
    parser.add_argument("--nu", type=float, help="Student's ν; estimated by default")
    parser.add_argument(
        "--means",
        action="store_true",
        help="the matrices are sample covariances (means of n outer products), and not sums",
    )
    arguments = parser.parse_args()
    try:
        if arguments.file is None:
            matrices, truth = simulated()
            report(matrices, arguments.n or SIMULATED_N, arguments.nu, truth=truth)
        else:
            report(read(arguments.file, arguments.key), arguments.n, arguments.nu, arguments.means)
    except (te.EllipError, OSError, EOFError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
