"""What an error advises can be done, and works."""

import inspect
import re

import pytest
import torch
from support import STUDENT, matrices, vectors

import torch_ellip as te
from torch_ellip import diagnostics, nn, sklearn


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
