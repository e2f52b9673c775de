"""Run by torchrun on two gloo processes, from test_ranks.py."""

import datetime
import gc
import sys

import pytest
import torch
import torch.distributed as dist
from support import C128, F32, F64, STUDENT, CustomStudent, assert_close, matrices, vectors
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import torch_ellip as te
from torch_ellip._geoopt import RiemannianAdam
from torch_ellip.fitting.samples import base

FITS = [
    (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, **o).center),
    (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, method="cg", **o).center),
    (matrices, lambda S, **o: te.fit_center(S, **o).center),
    (matrices, lambda S, **o: te.fit_wishart(S, None, te.StudentT(), **o).center),
    (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), **o).scatter),
    (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), "mean", **o).scatter),
    (vectors, lambda X, **o: te.fit_elliptical(X, te.Huber(), shrinkage="auto", **o).location),
    (vectors, lambda X, **o: te.fit_compound_gaussian(X, **o).scatter),
    (matrices, lambda S, **o: te.fit_wishart(S, 10, shrinkage="auto", **o).center),
    (vectors, lambda X, **o: te.fit_elliptical(X, **o).scatter),
    (vectors, lambda X, **o: te.fit_elliptical(X, shrinkage="nonlinear", **o).scatter),
    (vectors, lambda X, **o: te.fit_elliptical(X, structure=te.structures.LowRank(), **o).scatter),
    (vectors, lambda X, **o: te.fit_elliptical(X, te.StudentT(), **o).scatter),
    (vectors, lambda X, **o: te.fit_elliptical(X, STUDENT, method="cg", **o).location),
    (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), 0, **o).scaled_scatter()),
    (vectors, lambda X, **o: te.fit_compound_gaussian(X, 0.5, **o).scaled_scatter()),
]


def shard(data, cut, axis=1):
    return data.tensor_split([cut], axis)[dist.get_rank()]


def fits_match_one_process(group, cuts):
    for number, (make, fit) in enumerate(FITS):
        for cut, dtype in cuts if "--exhaustive" in sys.argv else [cuts[number % len(cuts)]]:
            data = make(2, 40, 3, dtype=dtype).requires_grad_()
            own = shard(data.detach(), cut).requires_grad_()
            found, expected = fit(own, process_group=group), fit(data)
            assert_close(found, expected, 1e-7)
            (found.abs().sum() / 2 + expected.abs().sum()).backward()
            assert_close(own.grad, shard(data.grad, cut), 1e-5)


def shards_on_both_sides_of_the_block_size(group):
    """Blocks of 16 real matrices or 28 real vectors hold the short shard, and not the long one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "_BLOCK", {"cpu": 84, "other": 84})
        fits_match_one_process(group, [(6, C128), (32, F64), (0, F64)])
    X = vectors(100_000, 8)
    found = te.fit_elliptical(shard(X, 70_000, 0), te.Tyler(), process_group=group)
    expected = te.fit_elliptical(X, te.Tyler())
    assert_close(found.scatter, expected.scatter, 1e-7)
    assert_close(found.location, expected.location, 1e-7)


def the_scale_of_a_shape_is_that_of_all_shards(group):
    X, counts = vectors(2, 41, 3), torch.arange(41) % 4
    X[:, :20] *= 3
    X[0, 5] = 0
    for cut in (0, 20):
        for weights in (None, counts):
            own = None if weights is None else shard(weights, cut, 0)
            options = {"sample_weight": own, "process_group": group}
            found = te.fit_elliptical(shard(X, cut), te.Tyler(), 0, **options)
            expected = te.fit_elliptical(X, te.Tyler(), 0, sample_weight=weights)
            # One rank may ask alone.
            if dist.get_rank() == 0:
                assert_close(found.scaled_scatter(own), expected.scaled_scatter(weights), 1e-7)


def ranks_that_disagree_are_told_where(group):
    S, X, k = matrices(6, 3), vectors(9, 3), dist.get_rank()
    cases = {
        r"n is 10.0 on rank 0, and 11.0 on rank 1": (te.fit_wishart, S, 10 + k),
        r"n is tensor": (te.fit_wishart, S, torch.tensor([10, 10 + k])),
        r"n is None": (te.fit_wishart, S, 10 if k else None),
        r"nu is 5.0 on rank 0, and 6.0": (te.fit_wishart, S, 10, te.StudentT(5 + k)),
        r"b is 1.0": (te.fit_wishart, S, 10, te.Kotz(1, 1 + k, 1)),
        r"weight is": (te.fit_elliptical, X, te.Huber(0.8 + k / 10)),
        r"family's weight": (te.fit_elliptical, X, CustomStudent(3.0 + k)),
        r"centre is": (te.fit_elliptical, X, STUDENT, 1 + k),
        r"floor is": (te.fit_compound_gaussian, X, 1.0 if k else "auto"),
    }
    for message, (fit, *arguments) in cases.items():
        with pytest.raises(te.InputError, match=message):
            fit(*arguments, process_group=group)
    for amount in (0.1 + k / 10, "auto" if k else 0):
        with pytest.raises(te.InputError, match="shrinkage"):
            te.fit_elliptical(X, shrinkage=amount, process_group=group)


def messages_do_not_grow_with_the_samples(group):
    sizes, reduce = [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda x, *a: (sizes.append(x.numel()), reduce(x, *a)))
        te.fit_elliptical(vectors(5000, 4), STUDENT, process_group=group)
    assert 0 < max(sizes) <= 16


def faults_raise_everywhere(group):
    S, rank = matrices(6, 3), dist.get_rank()
    spoiled = S.clone()
    spoiled[2] = torch.nan
    cases = [
        (spoiled, {}, r"S\[2\] on rank 1 holds NaN"),
        (S[..., :2], {}, "square"),
        (matrices(6, 4), {}, "same batch shape"),
        (S, {"sample_weight": -torch.ones(6)}, "negative"),
        (S, {"method": "cg"}, "same batch shape"),
    ]
    for data, options, message in cases:
        data, options = (data, options) if rank else (S, {})
        with pytest.raises(te.InputError, match=message):
            te.fit_wishart(data, 10, STUDENT, process_group=group, **options)


def replicas_follow_one_process(group):
    x, y = matrices(24, 4, dtype=F32), torch.arange(24) % 2
    local = te.nn.SPDNet([4, 3], 2)
    models = [
        DistributedDataParallel(te.nn.SPDNet([4, 3], 2, process_group=g)) for g in (group, None)
    ]
    models[0].module.load_state_dict(local.state_dict())
    halves = shard(x, 12, 0), shard(y, 12, 0)
    for model, (inputs, labels) in zip([*models, local], [halves, halves, (x, y)]):
        optimizer = RiemannianAdam(model.parameters(), lr=0.01, eps=1e-3)
        for _ in range(5):
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    for found, expected in zip(models[0].state_dict().values(), local.state_dict().values()):
        assert_close(found, expected, 1e-4)
    for model in models:
        own = torch.cat([p.detach().flatten() for p in model.parameters()])
        other = own.clone()
        dist.broadcast(other, 0)
        assert torch.equal(own, other)


def domains_are_joined_over_ranks(group):
    x, domains = matrices(30, 4, dtype=F32), torch.arange(30) // 10
    own = shard(x, 14, 0), shard(domains, 14, 0)
    local, joined, apart = (
        te.nn.SPDNet([4, 3], 2, process_group=g, dispersion=True) for g in (None, group, None)
    )
    joined.load_state_dict(local.state_dict())
    assert_close(joined(*own), shard(local(x, domains), 14, 0), 1e-4)
    assert_close(joined.eval()(x, domains), local.eval()(x, domains), 1e-4)
    # Without a group, each rank keeps the domains that it has met, however many.
    apart = DistributedDataParallel(apart)
    for _ in range(2):
        apart(shard(x, 10, 0), shard(domains, 10, 0)).sum().backward()


def a_step_takes_few_collectives_and_no_pickles(group):
    model, x, calls = te.nn.SPDNet([4, 3], 2, process_group=group), matrices(9, 4, dtype=F32), []
    reduce = dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda *a: (calls.append(1), reduce(*a)))
        patch.delattr(dist, "all_gather_object")
        model(x, torch.arange(9) % 2).sum().backward()
    assert len(calls) <= 6


def sharded_parameters_train_and_load():
    x, mesh = matrices(8, 4, dtype=F32), init_device_mesh("cpu", (2,))
    for make in (
        lambda: te.nn.SPDNet([4, 3], 2, dispersion=True),
        lambda: te.nn.WishartDiscriminant(4, 2),
    ):
        plain, sharded, fresh = make(), make(), fully_shard(make(), mesh=mesh)
        sharded.load_state_dict(plain.state_dict())
        for model in (plain, fully_shard(sharded, mesh=mesh)):
            model(x).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
        fresh.load_state_dict(sharded.state_dict())
        assert_close(fresh.eval()(x), plain.eval()(x), 1e-4)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    torch.manual_seed(0)
    fits_match_one_process(dist.group.WORLD, [(11, C128), (0, F64), (40, F64)])
    shards_on_both_sides_of_the_block_size(dist.group.WORLD)
    the_scale_of_a_shape_is_that_of_all_shards(dist.group.WORLD)
    ranks_that_disagree_are_told_where(dist.group.WORLD)
    messages_do_not_grow_with_the_samples(dist.group.WORLD)
    faults_raise_everywhere(dist.group.WORLD)
    replicas_follow_one_process(dist.group.WORLD)
    domains_are_joined_over_ranks(dist.group.WORLD)
    a_step_takes_few_collectives_and_no_pickles(dist.group.WORLD)
    sharded_parameters_train_and_load()
    # gloo aborts at exit if a DistributedDataParallel still holds its group.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
