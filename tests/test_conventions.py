"""What users of torch, pandas and the peers expect of any such library."""

import inspect
import math
import re

import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from support import F32, F64, STUDENT, array, assert_close, field, forms, matrices, spd, vectors
from torch.distributions import biject_to, kl_divergence, transform_to

import torch_ellip as te
from torch_ellip import diagnostics, nn, sklearn

GAUSSIAN = 1e12


def laws(dtype, family=STUDENT):
    scatter, location = spd(3, dtype=dtype), torch.randn(3, dtype=dtype)
    return {
        "Wishart": te.EllipticalWishart(6, scatter, family),
        "Elliptical": te.Elliptical(location, scatter, family),
        "compound": te.CompoundGaussian(location, scatter, torch.rand(2) + 1),
    }


@pytest.mark.parametrize("registry", [transform_to, biject_to], ids=["transform_to", "biject_to"])
@pytest.mark.parametrize("name", ["Wishart", "Elliptical", "compound"])
def test_supports_and_parameters_have_transforms(name, registry, dtype):
    law = laws(dtype)[name]
    pairs = [(x, getattr(law, key)) for key, x in law.arg_constraints.items()]
    for constraint, value in [*pairs, (law.support, law.sample((4,)))]:
        transform = registry(constraint)
        free = transform.inv(value)
        assert not free.is_complex() and free.shape == transform.inverse_shape(value.shape)
        assert_close(transform(free), value, 1e-9)
    assert law.log_prob(transform(torch.randn_like(free))).isfinite().all()


def test_the_bijections_jacobian(dtype):
    transform = biject_to(laws(dtype)["Wishart"].support)
    free, above = torch.randn(3 + 3 * field(dtype), dtype=F64), tuple(torch.triu_indices(3, 3, 1))

    def entries(x):
        upper = transform(x)[above]
        return torch.cat(
            [transform(x).diagonal().real, upper.real, upper.imag]
            if dtype.is_complex
            else [transform(x).diagonal(), upper]
        )

    expected = torch.autograd.functional.jacobian(entries, free).slogdet().logabsdet
    assert_close(transform.log_abs_det_jacobian(free, transform(free)), expected, 1e-10)


def test_divergences_from_the_identity_to_twice_it():
    eye, zero = torch.eye(3), torch.zeros(3)
    assert (
        abs(kl_divergence(te.Elliptical(zero, eye), te.Elliptical(zero, 2 * eye)) - 0.2897) < 1e-4
    )
    found = kl_divergence(te.EllipticalWishart(5, eye), te.EllipticalWishart(5, 2 * eye))
    assert abs(found - 1.4486) < 1e-4


@pytest.mark.parametrize("family", [te.Gaussian(), te.StudentT(9), te.Kotz(2, 0.7, 1)], ids=repr)
@pytest.mark.parametrize("name", ["Wishart", "Elliptical"])
def test_divergences_are_mean_log_ratios(name, family, dtype):
    first, second = laws(dtype, family)[name], laws(dtype, te.Gaussian())[name]
    second = te.EllipticalWishart(8.5, second.center) if name == "Wishart" else second
    draws = first.sample((40_000,))
    ratios = first.log_prob(draws) - second.log_prob(draws)
    assert abs(kl_divergence(first, second) - ratios.mean()) < 4 * ratios.std() / 200
    with pytest.raises(NotImplementedError, match="no closed form"):
        kl_divergence(second, laws(dtype)[name])


def test_the_mode_is_the_location_unless_the_density_peaks_on_a_shell():
    law = te.Elliptical(torch.ones(2), torch.eye(2), te.Kotz(torch.tensor([0.5, 1, 2]), 1, 1))
    assert law.mode[:2].eq(1).all() and law.mode[2].isnan().all()


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("n", "p"), [(0.01, 1), (3.5, 4), (3.01, 4), (16, 16), (63.1, 64)])
def test_log_prob_takes_the_laws_own_draws(n, p, single):
    for dtype in (single, torch.promote_types(single, F64)):
        law = te.EllipticalWishart(n, spd(p, dtype=dtype, condition=1e3), STUDENT)
        assert law.log_prob(law.sample((20_000 // p,))).isfinite().all()


@pytest.mark.parametrize("n", [5, 450, 1e8, 1e16])
def test_entropy_at_any_n(n):
    with mpmath.workdps(60):
        halves = [(mpmath.mpf(n) - j) / 2 for j in range(3)]
        gammas = sum(mpmath.loggamma(a) - (halves[0] - 2) * mpmath.digamma(a) for a in halves)
        expected = float(
            6 * mpmath.log(2 / mpmath.mpf(n)) + gammas + 3 * halves[0]
        ) + 1.5 * math.log(math.pi)
    assert_close(te.EllipticalWishart(n, torch.eye(3, dtype=F64) / n).entropy(), expected, 1e-12)


@pytest.mark.host
def test_pandas_missing_values_are_nan():
    X = array(vectors(30, 3))
    frame = pd.DataFrame(X).astype("Float64")
    frame.iloc[4, 1], X[4, 1], weights = pd.NA, np.nan, np.arange(30) != 4
    for given in (frame, frame.to_numpy(), frame.to_numpy().tolist()):
        for options in ({"sample_weight": weights}, {"nan_policy": "omit"}):
            expected = te.fit_elliptical(X, **options).scatter
            assert_close(te.fit_elliptical(given, **options).scatter, expected, 1e-12)
    with pytest.raises(te.InputError, match=r"X\[4\] holds NaN"):
        te.fit_elliptical(frame)


def test_no_momentum_is_a_cumulative_average():
    layer = nn.WishartBatchNorm(3, momentum=None, dispersion=True)
    x = matrices(50, 3, n=30, nu=GAUSSIAN, dtype=F32)
    for _ in range(2):
        layer.reset_running_stats()
        for size in (1.0, 1.1, 1.2, 1.3):
            layer(size * x)
        assert_close(layer.running_center, 1.15 * te.fit_center(x).center, 0.01)
        x = 5 * x


@pytest.mark.parametrize("family", [te.Gaussian(), STUDENT, te.Tyler()], ids=repr)
def test_vector_fits_have_a_bound_distances_and_p_values(family, dtype):
    M, truth = te.manifolds.UnitDeterminant(), torch.eye(3, dtype=dtype)
    X = vectors(400, 250, 3, dtype=dtype, nu=5.0 if family is STUDENT else GAUSSIAN, scatter=truth)
    fit = te.fit_elliptical(X[:, :200], family)
    bound = diagnostics.cramer_rao_bound(fit, "affine")
    assert_close(M.dist2(fit.scatter, truth).mean(), bound[0], 0.12)
    scatter = fit.scaled_scatter(np.ones(200))
    assert_close(fit.mahalanobis(X[:, 200:]), forms(X[:, 200:], fit.location, scatter), 1e-9)
    assert 0.04 < (diagnostics.outlier_p_values(X[:, 200:], fit) < 0.05).double().mean() < 0.06


def test_conjugate_gradient_says_whether_it_converged():
    x, matrix = torch.ones(20, dtype=F64, requires_grad=True), spd(20, condition=1e3)
    optimizer, seen = te.optim.RiemannianCG([x], max_iter=15, tol=1e-6), []

    def closure():
        (loss := x @ matrix @ x).backward()
        return loss

    while not optimizer.converged:
        optimizer.step(closure)
        seen.append(float((matrix @ x.detach()).norm()))
    assert len(seen) > 1 and seen[-1] <= 1e-6 * matrix.sum(1).norm() < seen[-2]


def test_an_image_of_matrices_can_estimate_n():
    fit = te.fit_windows(matrices(9, 9, 3, n=20, nu=GAUSSIAN), 9)
    assert fit.n.shape == (9, 9) and 17 < fit.n[4, 4] < 24


def spoiled(x):
    x[(0,) * (x.ndim - 1)] = torch.nan
    return x


def without_a_channel(x):
    return x * (keep := torch.arange(3) > 0) * (keep[:, None] if x.shape[-2] == 3 else 1)


# The function whose arguments a message may name, its data, and the call.
CALLS = [
    (te.fit_wishart, (2, 9, 3), matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, **o)),
    (te.fit_center, (2, 9, 3), matrices, te.fit_center),
    (te.fit_elliptical, (2, 9, 3), vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), **o)),
    (te.fit_compound_gaussian, (2, 19, 3), vectors, te.fit_compound_gaussian),
    (te.fit_windows, (5, 5, 3), vectors, lambda X, **o: te.fit_windows(X, 5, STUDENT, **o)),
    (
        diagnostics.omnibus_test,
        (2, 9, 3),
        matrices,
        lambda S, **o: diagnostics.omnibus_test(S, 9, **o),
    ),
    (
        diagnostics.change_test,
        (2, 8, 3),
        matrices,
        lambda S, **o: diagnostics.change_test(*S.chunk(2, 1), 9, **o),
    ),
    (nn.WishartBatchNorm, (9, 3), matrices, lambda S: nn.WishartBatchNorm(3)(S)),
    (nn.WishartPool, (9, 3), matrices, nn.WishartPool()),
    (nn.Covariance, (2, 9, 3), vectors, lambda X: nn.Covariance(te.Tyler())(X.mT)),
    (sklearn.Covariances, (2, 9, 3), vectors, lambda X: sklearn.Covariances().transform(X.mT)),
    (sklearn.TangentSpace, (9, 3), matrices, lambda S: sklearn.TangentSpace().fit(S)),
]
REMEDIES = {
    "shrinkage": lambda x: 0.1,
    "on_failure": lambda x: "mask",
    "nan_policy": lambda x: "omit",
    "sample_weight": lambda x: x.flatten(2).isfinite().all(-1),
    "max_iter": lambda x: 1000,
}


@pytest.mark.host
@pytest.mark.parametrize(
    ("function", "shape", "make", "call"), CALLS, ids=[x[0].__name__ for x in CALLS]
)
def test_each_remedy_that_an_error_names_exists_and_works(function, shape, make, call):
    own, messages = inspect.signature(function).parameters, []
    cases = [(spoiled(make(*shape)), {}), (without_a_channel(make(*shape)), {})]
    for x, options in cases + [(make(*shape), {"max_iter": 1})] * ("max_iter" in own):
        try:
            call(x, **options)
        except te.EllipError as error:
            messages.append(str(error))
            named = set(re.findall(rf"\b({'|'.join(REMEDIES)}|init|tol)\b", messages[-1]))
            assert named <= own.keys(), messages[-1]
            for name in named & REMEDIES.keys() - ({"shrinkage"} if options else set()):
                call(x, **options | {name: REMEDIES[name](x)})
    assert messages
