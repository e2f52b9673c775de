import numpy as np
import pytest
import scipy.linalg
import torch
from support import (
    F32,
    F64,
    STUDENT,
    array,
    assert_close,
    assert_same_scatter,
    field,
    gradcheck,
    matrices,
    spd,
    sym,
    trace,
    vectors,
)

import torch_ellip as te
from torch_ellip import nn

pytestmark = pytest.mark.usefixtures("both_paths")

ARGUMENTS = {
    "BiMap": (4, 3),
    "Covariance": (STUDENT,),
    "ExpEig": (),
    "LogEig": (),
    "ReEig": (0.3,),
    "SPDNet": ([4, 3, 2], 3),
    "Vectorize": (),
    "WishartBatchNorm": (4,),
    "WishartDiscriminant": (4, 3),
    "WishartPool": (),
}
each_layer = pytest.mark.parametrize("name", nn.__all__)


def build(name, dtype, **place):
    return getattr(nn, name)(*ARGUMENTS[name], dtype=dtype, **place)


def example(name, *batch, dtype):
    if name == "Covariance":
        return vectors(*batch, 20, 4, dtype=dtype).mT
    return matrices(*batch, 4, dtype=dtype, nu=20.0) / 10


@each_layer
def test_any_leading_dimensions_and_precision(name, single, device):
    layer, x = build(name, single, device=device), example(name, 2, 3, 5, dtype=single)
    before, found = x.clone(), layer(x)
    assert found.dtype.to_real() == F32 and torch.equal(x, before)
    layer.eval()
    assert_close(layer(x)[1, 2], layer(x[1, 2]), 1e-5)
    assert layer(x[:0]).shape == (0, *found.shape[1:])


@each_layer
def test_gradients(name, dtype):
    layer, x = build(name, dtype), example(name, 6, dtype=dtype)
    layer(x)
    names = [key for key, _ in layer.named_parameters()]

    def call(x, *values):
        x = x if name == "Covariance" else sym(x)
        return torch.func.functional_call(layer, dict(zip(names, values)), x)

    assert gradcheck(call, x, *layer.parameters(), atol=1e-4)


@each_layer
@pytest.mark.parametrize("case", ["low rank", "shared null space", "one zero", "all zero"])
def test_rank_deficient_input_stays_finite(name, case, single):
    x = torch.randn(8, 4, 20 if name == "Covariance" else 2, dtype=single)
    if case == "shared null space" or (case == "low rank" and name == "Covariance"):
        x[:, 2:] = x[:, :2]
    x[: {"one zero": 1, "all zero": 8}.get(case, 0)] = 0
    x = (x if name == "Covariance" else x @ x.mH / 2).requires_grad_()
    layer = build(name, single)
    found = layer(x)
    found.abs().sum().backward()
    gradients = [p.grad for p in (x, *layer.parameters()) if p.grad is not None]
    assert all(value.isfinite().all() for value in (found, *gradients))


def test_spectral_layers_match_scipy(dtype):
    x = spd(3, 5, dtype=dtype, condition=1e6) * 1e-20
    x[0] = 1e-20 * spd(5, dtype=dtype)
    values = np.linalg.eigvalsh(array(x))
    floored = np.maximum(values, 1e-2 * values.mean(-1, keepdims=True))
    assert_close(torch.linalg.eigvalsh(nn.ReEig(1e-2)(x)), floored, 1e-12)
    assert_close(nn.LogEig(1e-2)(x), nn.LogEig()(nn.ReEig(1e-2)(x)), 1e-12)
    assert_close(scipy.linalg.expm(array(nn.LogEig()(x))), x, 1e-10)
    assert_close(nn.ExpEig()(nn.LogEig()(x)), x, 1e-10)


def test_vectorize_is_an_isometry(dtype):
    x, y = spd(2, 4, dtype=dtype)
    u, v = nn.Vectorize()(torch.stack([x, y]))
    assert u.dtype == F64 and len(u) == (16 if dtype.is_complex else 10)
    assert_close(u @ v, trace(x @ y), 1e-13)


def test_bimap_is_a_congruence_by_orthonormal_columns(dtype):
    layer, x = nn.BiMap(5, 3, dtype=dtype), spd(2, 5, dtype=dtype)
    assert_close(layer.weight.mH @ layer.weight, torch.eye(3), 1e-14)
    assert_close(layer(x), layer.weight.mH @ x @ layer.weight, 1e-13)


def test_covariance_is_numpys_or_the_robust_fit(dtype):
    x = vectors(2, 50, 3, dtype=dtype).mT + 1e6
    assert_close(nn.Covariance()(x)[1], np.cov(array(x[1]), bias=True), 1e-9)
    expected = te.fit_elliptical(x.mT, te.Tyler(), shrinkage=0.2).scaled_scatter()
    assert_close(nn.Covariance(te.Tyler(), 0.2)(x), expected, 1e-9)


def test_a_learnable_nu_trains_and_is_saved():
    layer = nn.Covariance(te.StudentT(torch.nn.Parameter(torch.tensor(5.0))))
    layer(vectors(2, 30, 3).mT).sum().backward()
    assert layer.family_nu.grad != 0 and list(layer.state_dict()) == ["family_nu"]


def test_batch_norm_centres_on_the_bias_and_tracks(dtype):
    layer, x = (
        nn.WishartBatchNorm(3, 10, STUDENT, dtype=dtype),
        matrices(40, 3, dtype=dtype) * 1e-12,
    )
    bias = spd(3, dtype=dtype)
    with torch.no_grad():
        layer.bias_root.copy_(te.linalg.sqrtm(bias))
    trained = layer(x)
    assert_same_scatter(10 * te.fit_wishart(trained, 10, STUDENT).center, bias, 1e-6)
    assert_close(layer.eval()(x), trained, 1e-12)
    assert layer.num_batches_tracked == 1


def test_one_huge_trial_barely_moves_the_others(single):
    x = matrices(64, 8, n=64, nu=1e6, dtype=single)
    spoiled = x.clone()
    spoiled[0] *= 10_000
    clean, found = (nn.WishartBatchNorm(8, dtype=single)(batch)[1:] for batch in (x, spoiled))
    frechet = te.manifolds.PositiveDefinite().frechet_mean
    assert_close(found, clean, 0.04)
    assert trace(frechet(spoiled)) / trace(frechet(x)) > 1.15


def test_pool_is_the_weighted_centre(dtype):
    x, weights = matrices(2, 7, 3, dtype=dtype), torch.rand(2, 7, dtype=F64)
    expected = 10 * te.fit_wishart(x, 10, STUDENT, sample_weight=weights).center
    assert_close(nn.WishartPool(10, STUDENT)(x, weights), expected, 1e-9)
    assert gradcheck(lambda w: nn.WishartPool()(x, w), weights, atol=1e-4)


def test_discriminant_logits_are_scaled_log_likelihoods(dtype):
    head, x = nn.WishartDiscriminant(3, 4, 10, STUDENT, dtype=dtype), matrices(6, 3, dtype=dtype)
    logits = head(x)
    exact = te.EllipticalWishart(10, head.centers, STUDENT).log_prob(10 * x[:, None])
    assert_close(logits.diff() * field(x) * 5, exact.diff(), 1e-9)


def test_network_does_not_depend_on_units(single):
    x = matrices(32, 6, dtype=single)
    found = []
    for scale in (1, 1e-12, 1e-26):
        torch.manual_seed(1)
        model = nn.SPDNet([6, 4, 3], 2, dtype=single)
        model(x * scale).square().sum().backward()
        found.append(torch.cat([model.eval()(x * scale).flatten(), *model.features[1].weight.grad]))
    assert_close(torch.stack(found[1:]), found[0].expand(2, -1), 1e-3)


def test_log_after_reeig_sees_a_change_in_between(dtype):
    floored = nn.ReEig(0.1)(matrices(4, 5, n=2, dtype=dtype))
    before = nn.LogEig()(floored)
    assert_close(before, te.linalg.logm(floored.clone()), 1e-12)
    floored[1:].mul_(2)
    assert_close(nn.LogEig()(floored), te.linalg.logm(floored.clone()), 1e-12)
    assert not torch.allclose(nn.LogEig()(floored), before)


@pytest.mark.parametrize("layer", [nn.ReEig(), nn.LogEig(), nn.ExpEig(), nn.WishartBatchNorm(5)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.host
def test_a_matrix_that_is_not_finite_is_named(layer, value):
    x = spd(6, 5, dtype=F32)
    x[2, 3, 3] = value
    with pytest.raises(te.InputError, match=r"input\[2\] holds NaN"):
        layer(x)


@pytest.mark.parametrize(("shape", "location"), [((3, 4), "joint"), ((3, 3), 0)])
def test_tylers_covariance_where_the_times_barely_determine_it(shape, location):
    """The least shrinkage leaves these equations too flat to solve."""
    covariance = nn.Covariance(te.Tyler(), location=location)(torch.randn(shape))
    assert torch.linalg.eigvalsh(covariance).min() > 0


@pytest.mark.parametrize("write", [lambda y: y.data.mul_(2), lambda y: y.numpy().__imul__(2)])
@pytest.mark.host
def test_log_eig_sees_a_write_to_the_output_of_re_eig(write):
    y = nn.ReEig(0.5)(spd(5, 4))
    expected = nn.LogEig()(2 * y)
    write(y)
    assert_close(nn.LogEig()(y), expected, 1e-13)


def test_a_wide_discriminant_on_two_threads(two_threads):
    """torch's batched LU corrupts its pivots at this size."""
    layer, x = nn.WishartDiscriminant(256, 4), spd(3, 256, dtype=torch.float32)
    layer(x).square().sum().backward()
    assert layer.precision_roots.grad.isfinite().all()
    roots = layer.precision_roots.detach()
    assert_close(
        layer.centers / layer.scale.units() @ roots @ roots, torch.eye(256).expand(4, -1, -1), 1e-5
    )
