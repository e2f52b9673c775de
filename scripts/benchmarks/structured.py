"""Structured scatters by conjugate gradient on plain parameters, as a user could write them."""

import torch

import torch_ellip as te
from torch_ellip.structures import Factor, Kronecker, LowRank, Persymmetric, Toeplitz


def leaves(*values):
    return [x.clone().requires_grad_() for x in values]


def square(x):
    return x @ x.mH


def near_identity(p, dtype):
    return torch.eye(p) + 0.5 * p**-0.5 * torch.randn(p, p, dtype=dtype)


def toeplitz(structure, p, dtype):
    """The covariance of a moving average. Every definite Toeplitz matrix is one, if it is long."""
    (taps,) = leaves(torch.randn(6 * p, dtype=dtype) * 0.6 ** torch.arange(6 * p))
    return [taps], lambda: square(
        torch.nn.functional.pad(taps, (p - 1,) * 2).unfold(0, 7 * p - 1, 1)
    )


def persymmetric(structure, p, dtype):
    (root,) = leaves(near_identity(p, dtype))
    return [root], lambda: (square(root) + square(root).T.flip(0, 1)) / 2


def kronecker(structure, p, dtype):
    roots = leaves(near_identity(structure.p1, dtype), near_identity(structure.p2, dtype))
    return roots, lambda: torch.kron(*map(square, roots))


def with_noise(structure, p, dtype):
    noises = torch.zeros(p if isinstance(structure, Factor) else 1, dtype=torch.float64)
    loadings, logs = leaves(torch.randn(p, structure.rank, dtype=dtype), noises)
    return [loadings, logs], lambda: square(loadings) + torch.diag(logs.exp().expand(p))


# Each gives random parameters, and a function for their scatter.
PARAMETERS = {
    Toeplitz: toeplitz,
    Persymmetric: persymmetric,
    Kronecker: kronecker,
    LowRank: with_noise,
    Factor: with_noise,
}


def descended(X, family, structure):
    """The maximum likelihood scatter of centred rows."""
    c, p = 1 + X.is_complex(), X.shape[-1]
    parameters, scatter = PARAMETERS[type(structure)](structure, p, X.dtype)
    optimizer = te.optim.RiemannianCG(parameters, max_iter=5000, tol=1e-8)

    def closure():
        optimizer.zero_grad()
        factor = torch.linalg.cholesky_ex(scatter()).L
        q = c * torch.linalg.solve_triangular(factor, X.T, upper=False).abs().square().sum(0)
        log_h = -c * p / 2 * q.log() if family.directional else family.log_h(q, c * p)
        loss = c * factor.diagonal().real.log().sum() - log_h.mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    return scatter().detach()
