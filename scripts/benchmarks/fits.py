"""The estimators."""

from functools import partial

import numpy as np
from pyriemann.geometry.covariance import covariance_mest
from statsmodels.robust.covariance import cov_tyler

import torch_ellip as te

from .harness import Row, short, with_backward
from .inputs import C64, C128, F32, F64, STUDENT, matrices, vectors
from .paper_methods import compound_scatter, wishart_center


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
    cases = [
        (1, 300, 16, 100, 3),
        (200, 300, 16, 100, 10),
        (2000, 30, 3, 10, 100),
        (1, 2000, 64, 500, 3),
    ]
    for sets, count, p, n, target in [
        *cases,
        (1, 20, 2, 5, 1),
        (20, 100, 40, 60, 1),
        (1, 60, 256, 300, 1),
    ]:
        S = matrices(sets, count, p, n, F64, device)
        peer, scale = looped(partial(wishart_center, n=n, nu=5), S, 40)
        for method in ("auto", "cg", "adam") if (count, p) in ((300, 16), (30, 3)) else ("auto",):
            yield Row(
                f"fit_wishart {method}, {sets} × {count} × {p}",
                lambda S=S, n=n, method=method: te.fit_wishart(S, n, STUDENT, method=method).center,
                {"pymanopt": peer},
                target if method == "auto" else 1,
                scale,
                1e-4,
                S,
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
    cases = [(500, 256, 22, F64, 2), (20000, 49, 3, C128, 30), (1, 100000, 64, F64, 1.5)]
    for sets, count, p, dtype, target in [
        *cases,
        (1, 100, 5, F64, 1),
        (1, 2000, 256, F64, 1),
        (100, 500, 12, C128, 1),
    ]:
        X = vectors(sets, count, p, dtype, device)
        peer, scale = looped(pyriemann_tyler, X, 100)
        peers = {"pyriemann": peer}
        if not dtype.is_complex:
            peers["statsmodels"] = looped(statsmodels_tyler, X, 100)[0]
        yield Row(
            f"Tyler, {sets} × {count} × {p} {short(dtype)}",
            lambda X=X: te.fit_elliptical(X, te.Tyler(), 0).scatter,
            peers,
            target,
            scale,
            1e-5,
            X,
        )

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
    for method, target in (("auto", 20), ("cg", 1), ("adam", 1)):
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
            f"{name}, with backward", with_backward(fit, data), {"its forward": forward}, 1 / 3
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
