"""Run by torchrun on two gloo processes, from test_scaling.py."""

import datetime
import gc

import pytest
import torch
import torch.distributed as dist
from support import C128, F32, F64, STUDENT, assert_close, matrices, vectors
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import torch_ellip as te
from torch_ellip._geoopt import RiemannianAdam

FITS = [
    (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, **o).center),
    (matrices, lambda S, **o: te.fit_wishart(S, 10, STUDENT, method="cg", **o).center),
    (matrices, lambda S, **o: te.fit_wishart(S, None, te.StudentT(), **o).center),
    (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), **o).scatter),
    (vectors, lambda X, **o: te.fit_elliptical(X, te.Tyler(), "mean", **o).scatter),
    (vectors, lambda X, **o: te.fit_elliptical(X, te.Huber(), shrinkage="auto", **o).location),
    (vectors, lambda X, **o: te.fit_compound_gaussian(X, **o).scatter),
]


def shard(data, cut, axis=1):
    return data.tensor_split([cut], axis)[dist.get_rank()]


def fits_match_one_process(group):
    for make, fit in FITS:
        for cut, dtype in ((11, C128), (0, F64), (40, F64)):
            data = make(2, 40, 3, dtype=dtype).requires_grad_()
            own = shard(data.detach(), cut).requires_grad_()
            found, expected = fit(own, process_group=group), fit(data)
            assert_close(found, expected, 1e-7)
            (found.abs().sum() / 2 + expected.abs().sum()).backward()
            assert_close(own.grad, shard(data.grad, cut), 1e-5)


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


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    torch.manual_seed(0)
    fits_match_one_process(dist.group.WORLD)
    messages_do_not_grow_with_the_samples(dist.group.WORLD)
    faults_raise_everywhere(dist.group.WORLD)
    replicas_follow_one_process(dist.group.WORLD)
    # gloo aborts at exit if a DistributedDataParallel still holds its group.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
