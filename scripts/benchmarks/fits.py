"""The estimators."""

from functools import partial

import numpy as np
from pyriemann.geometry.covariance import covariance_mest
from statsmodels.robust.covariance import cov_tyler

import torch_ellip as te

from . import batched_numpy
from .harness import Row, short, with_backward
from .inputs import C64, C128, F32, F64, STUDENT, matrices, vectors
from .paper_methods import compound_scatter, wishart_center

MORE = "more work"


class Cauchy(te.DensityGenerator):
    def log_h(self, q, d):
        return -(1 + d) / 2 * q.log1p()


def looped(function, data, most):
    """The peer on the first ``most`` problems, and the factor that scales its time to all."""
    some = data[:most].numpy(force=True)
    return (lambda: np.stack([function(x) for x in some])), len(data) / len(some)


def unit_determinant(x):
    return x / np.exp(np.linalg.slogdet(x)[1] / len(x))


def pyriemann_tyler(x):
    return unit_determinant(
        covariance_mest(x.T, "tyl", tol=1e-8, n_iter_max=500, assume_centered=True)
    )


def statsmodels_tyler(x):
    return unit_determinant(cov_tyler(x, maxiter=500, eps=1e-8).cov)


def wishart_rows(device):
    # The targets are against pymanopt, and against the batched iteration.
    for sets, count, p, n, targets in [
        (1, 300, 16, 100, (10, 1)),
        (200, 300, 16, 100, (40, 3)),
        (2000, 30, 3, 10, (1500, 5)),
        (1, 2000, 64, 500, (5, 1)),
        (1, 20, 2, 5, (2, 1)),
        (700, 50, 7, 12, (2, 2)),
        (20, 100, 40, 60, (2, 2)),
        (1, 200, 120, 150, (2, 1)),
        (1, 60, 256, 300, (2, 1)),
    ]:
        S = matrices(sets, count, p, n, F64, device)
        size = f"{sets} × {count} × {p}"
        peer, scale = looped(partial(wishart_center, n=n, nu=5), S, 40)

        def fit(method="auto", S=S, n=n):
            return te.fit_wishart(S, n, STUDENT, method=method).center

        for method in ("auto", "cg", "adam") if (count, p) in ((300, 16), (30, 3)) else ("auto",):
            target = targets[0] if method == "auto" else 1
            name = f"fit_wishart {method}, {size}"
            yield Row(name, partial(fit, method), {"pymanopt": peer}, target, scale, 1e-4, S)
        batched = partial(batched_numpy.wishart_center, S.numpy(force=True), n, 5)
        yield Row(
            f"fit_wishart auto, {size}", fit, {"batched NumPy": batched}, targets[1], 1, 1e-6, S
        )
        if targets[0] > 2:
            unknown = partial(te.fit_wishart, S, n, te.StudentT())
            yield Row(
                f"fit_wishart, ν estimated, {size}", unknown, {"ν known": fit}, 1 / 3, 1, MORE
            )
    for dtype in (F32, C64):
        S = matrices(200, 300, 16, 100, dtype, device)
        yield Row(
            f"fit_wishart, 200 × 300 × 16 {short(dtype)}",
            partial(te.fit_wishart, S, 100, STUDENT),
            {"floor: mean": partial(S.mean, 1)},
            data=S,
        )
    S = matrices(50, 300, 16, 100, F64, device)
    for name, family in (("Kotz", te.Kotz(5, 1.5, 0.1)), ("a user's log h", Cauchy())):
        yield Row(
            f"fit_wishart with {name}, 50 × 300 × 16",
            partial(te.fit_wishart, S, 100, family),
            {"floor: StudentT": partial(te.fit_wishart, S, 100, STUDENT)},
            data=S,
        )
    S = matrices(1, 3000, 8, 20, F64, device)
    yield Row(
        "fit_wishart with n and ν unknown, 3000 × 8",
        partial(te.fit_wishart, S, None, te.StudentT()),
        {"floor: both known": partial(te.fit_wishart, S, 20, STUDENT)},
    )


def vector_rows(device):
    for sets, count, p, dtype, target in [
        (1, 100, 5, F64, 2),
        (500, 256, 22, F64, 6),
        (1, 100000, 64, F64, 2.5),
        (20000, 49, 3, C128, 400),
        (3000, 25, 2, F64, 2),
        (100, 500, 12, C128, 2),
        (1, 2000, 120, F64, 2),
        (1, 2000, 256, F64, 2),
    ]:
        X = vectors(sets, count, p, dtype, device)
        peer, scale = looped(pyriemann_tyler, X, 100)
        peers = {"pyriemann": peer}
        if not dtype.is_complex:
            peers["statsmodels"] = looped(statsmodels_tyler, X, 100)[0]
        name = f"Tyler, {sets} × {count} × {p} {short(dtype)}"

        def fit(X=X):
            return te.fit_elliptical(X, te.Tyler(), 0).scatter

        yield Row(name, fit, peers, target, scale, 1e-5, X)
        batched = partial(batched_numpy.tyler, X.numpy(force=True))
        yield Row(name, fit, {"batched NumPy": batched}, 2, 1, 1e-5, X)

    X = vectors(200, 256, 22, F64, device)
    options = {"tol": 1e-8, "n_iter_max": 2000, "assume_centered": True}
    peer, scale = looped(lambda x: covariance_mest(x.T, "stu", nu=10, **options), X, 20)
    yield Row(
        "Student, 200 × 256 × 22",
        lambda: te.fit_elliptical(X, STUDENT, 0).scatter,
        {"pyriemann": peer},
        1,
        scale,
        1e-5,
        X,
    )

    Z = vectors(200, 100, 10, C128, device)
    chosen = te.fit_compound_gaussian(Z).regularization[:6].tolist()
    some = Z[:6].numpy(force=True)
    for method, target in (("auto", 400), ("cg", 1), ("adam", 1)):
        yield Row(
            f"fit_compound_gaussian {method}, 200 × 100 × 10 complex128",
            lambda method=method: te.fit_compound_gaussian(Z, method=method).scatter,
            {"pymanopt": lambda: np.stack(list(map(compound_scatter, some, chosen)))},
            target,
            200 / 6,
            1e-4,
            Z,
        )

    image = vectors(200, 200, 3, C64, device)
    strip = image[:7, :106].unfold(1, 7, 1).permute(1, 0, 3, 2).flatten(1, 2).to(C128)
    peer, _ = looped(pyriemann_tyler, strip, 100)
    yield Row(
        "fit_windows Tyler 7×7, 200 × 200 × 3 complex64",
        lambda: te.fit_windows(image, 7, te.Tyler(), 0).scatter[3, 3:],
        {"pyriemann": peer},
        1,
        400,
        1e-3,
    )


def gradient_rows(device):
    """The target of a third says that backward costs at most twice the forward."""
    cases = {
        "fit_wishart, 200 × 300 × 16": (
            lambda S: te.fit_wishart(S, 100, STUDENT).center,
            matrices(200, 300, 16, 100, F64, device),
        ),
        "fit_wishart, 2000 × 30 × 3": (
            lambda S: te.fit_wishart(S, 10, STUDENT).center,
            matrices(2000, 30, 3, 10, F64, device),
        ),
        "fit_wishart, 1 × 2000 × 64": (
            lambda S: te.fit_wishart(S, 500, STUDENT).center,
            matrices(1, 2000, 64, 500, F64, device),
        ),
        "fit_wishart, 1 × 300 × 16": (
            lambda S: te.fit_wishart(S, 100, STUDENT).center,
            matrices(1, 300, 16, 100, F64, device),
        ),
        "fit_wishart, ν estimated, 200 × 300 × 16": (
            lambda S: te.fit_wishart(S, 100, te.StudentT()).center,
            matrices(200, 300, 16, 100, F64, device),
        ),
        "fit_wishart, ν estimated with shrinkage, 200 × 300 × 16": (
            lambda S: te.fit_wishart(S, 100, te.StudentT(), shrinkage=0.1).center,
            matrices(200, 300, 16, 100, F64, device),
        ),
        "fit_wishart, n estimated, 200 × 300 × 16": (
            lambda S: te.fit_wishart(S, None, STUDENT).center,
            matrices(200, 300, 16, 100, F64, device),
        ),
        "Tyler, 20000 × 49 × 3 complex128": (
            lambda X: te.fit_elliptical(X, te.Tyler(), 0).scatter,
            vectors(20000, 49, 3, C128, device),
        ),
        "Tyler with shrinkage, 100 × 256 × 22": (
            lambda X: te.fit_elliptical(X, te.Tyler(), shrinkage=0.1).scatter,
            vectors(100, 256, 22, F64, device),
        ),
        "fit_wishart, 1 × 64 × 8": (
            lambda S: te.fit_wishart(S, 20, STUDENT).center,
            matrices(1, 64, 8, 20, F64, device),
        ),
        "Tyler joint, 100 × 256 × 22": (
            lambda X: te.fit_elliptical(X, te.Tyler()).scatter,
            vectors(100, 256, 22, F64, device),
        ),
        "compound, 200 × 100 × 10": (
            lambda X: te.fit_compound_gaussian(X).scatter,
            vectors(200, 100, 10, C128, device),
        ),
    }
    for name, (fit, data) in cases.items():
        forward = partial(fit, data.clone().requires_grad_())
        yield Row(
            f"{name}, with backward",
            with_backward(fit, data),
            {"its forward": forward},
            1 / 3,
            1,
            MORE,
        )


def accelerator_rows(device):
    S = matrices(10_000, 300, 16, 100, F32, device)
    yield Row(
        "fit_wishart, 10,000 × 300 × 16 float32 (goal 50 ms)",
        partial(te.fit_wishart, S, 100, STUDENT),
        {"floor: mean": partial(S.mean, 1)},
        data=S,
    )
    X = vectors(1_000_000, 49, 3, C64, device)
    yield Row(
        "Tyler, 1,000,000 × 49 × 3 complex64 (goal 0.5 s)",
        partial(te.fit_elliptical, X, te.Tyler(), 0),
        {"floor: covariance": lambda: X.mH @ X},
        data=X,
    )


def rows(device):
    yield from wishart_rows(device)
    yield from vector_rows(device)
    yield from gradient_rows(device)
    if device.type == "cuda":
        yield from accelerator_rows(device)
