import numpy as np
import pytest
import scipy.linalg
import torch
from support import F32, F64, STUDENT, array, assert_close, double, gradcheck, spd, sym

import torch_ellip as te
from torch_ellip.manifolds import pairwise

pytestmark = pytest.mark.usefixtures("both_paths")
M = te.manifolds.PositiveDefinite()


@pytest.fixture(params=[9, 9 * 40, 2**21], ids=["pairs", "blocks", "whole"])
def any_block(request, monkeypatch):
    monkeypatch.setattr(pairwise, "_BLOCK", request.param)


def by_scipy(x, y):
    logs = [
        [np.log(scipy.linalg.eigvalsh(b, a)) for b in array(double(y))] for a in array(double(x))
    ]
    return np.linalg.norm(logs, axis=-1)


def test_distances_match_scipy(any_block, dtype):
    x, y = spd(7, 3, dtype=dtype) * 1e-12, spd(19, 3, dtype=dtype) * 1e-12
    assert_close(M.pairwise_dist(x, y), by_scipy(x, y), 1e-13)
    assert_close(M.pairwise_dist(x, y, squared=True), by_scipy(x, y) ** 2, 1e-13)
    among = M.pairwise_dist(y)
    assert_close(among, by_scipy(y, y), 1e-13)
    assert torch.equal(among, among.T) and not among.diagonal().any()


def test_ill_conditioned_pairs_in_single_precision(single):
    x = torch.cat([spd(5, 8, dtype=single, condition=1e5), spd(5, 8, dtype=single)])
    assert_close(M.pairwise_dist(x)[:5, :5], by_scipy(x, x)[:5, :5], 1e-6)


def test_batches_and_metrics_broadcast(any_block):
    x, y, n = spd(2, 1, 4, 3), spd(3, 5, 3), torch.tensor([5.0, 9.0, 20.0], dtype=F64)
    found = te.manifolds.EllipticalWishartManifold(n, STUDENT).pairwise_dist(x, y)
    one = te.manifolds.EllipticalWishartManifold(9, STUDENT)
    assert found.shape == (2, 3, 4, 5)
    assert_close(found[1, 1], one.dist(x[1, 0, :, None], y[1]), 1e-13)


def test_gradients(any_block, dtype):
    x, y = spd(4, 3, dtype=dtype), spd(7, 3, dtype=dtype)
    assert gradcheck(lambda x, y: M.pairwise_dist(sym(x), sym(y)), x, y)
    assert gradcheck(lambda y: M.pairwise_dist(sym(y)), y)
    (expected,) = torch.autograd.grad(
        M.pairwise_dist(leaf := x.clone().requires_grad_(), y).sum(), leaf
    )
    assert_close(torch.func.grad(lambda x: M.pairwise_dist(x, y).sum())(x), expected, 1e-12)
    assert_close(M.pairwise_dist(y.clone().requires_grad_()), M.pairwise_dist(y), 1e-13)


def test_the_graph_keeps_no_matrix_for_each_pair():
    x, kept = spd(60, 8).requires_grad_(), {}

    def pack(saved):
        kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        found = M.pairwise_dist(x, x.flip(0))
    assert sum(kept.values()) <= 2 * x.nbytes + found.nbytes


@pytest.mark.host
def test_arrays_mixed_types_and_empty_sets():
    x, y = spd(4, 3, dtype=F32), spd(5, 3, dtype=torch.complex128)
    assert_close(M.pairwise_dist(x.numpy(), list(y)), by_scipy(x, y), 1e-12)
    assert M.pairwise_dist(x[:0], x).shape == (0, 4)
    assert M.pairwise_dist(x, x[:0]).shape == (4, 0)
    assert M.pairwise_dist(x[:0]).shape == (0, 0)
    assert M.pairwise_dist(x[:1]).tolist() == [[0]]


def test_bad_input_is_named(any_block):
    x, y = spd(5, 3), spd(50, 3)
    y[41] *= -1
    with pytest.raises(te.InputError, match=r"y\[41\] is not positive"):
        M.pairwise_dist(x, y)
    x[3, 0, 1] += 1e-2
    with pytest.raises(te.InputError, match=r"x\[3\] is not symmetric"):
        M.pairwise_dist(x)
    with pytest.raises(te.InputError, match="3 channels and y has 4"):
        M.pairwise_dist(x, spd(2, 4))
    with pytest.raises(te.InputError, match=r"pass y\[None\]"):
        M.pairwise_dist(x, y[0])
    with pytest.raises(te.InputError, match="The result needs"):
        M.pairwise_dist(y[:1].expand(10**7, 3, 3))
