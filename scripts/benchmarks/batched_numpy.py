"""The fixed points as a user would write them for a batch, with no checks."""

import numpy as np
import scipy.stats

TOLERANCE = 1e-8


def _iterate(step, scatter):
    for _ in range(2000):
        last, scatter = scatter, step(scatter)
        change = np.linalg.norm(scatter - last, axis=(1, 2)) / np.linalg.norm(last, axis=(1, 2))
        if change.max() < TOLERANCE:
            return scatter
    raise RuntimeError("The NumPy iteration did not converge.")


def wishart_center(S, n, nu):
    """w = 1/(ν + q) and Σ = Σₖ wₖSₖ/(n·Σₖ wₖ), by two matrix products a step."""
    flat = S.reshape(*S.shape[:2], -1)

    def step(center):
        weights = 1 / (nu + flat @ np.linalg.inv(center).reshape(len(S), -1, 1))
        sums = weights.transpose(0, 2, 1) @ flat / (n * weights.sum(1, keepdims=True))
        return sums.reshape(center.shape)

    return _iterate(step, S.mean(1) / n)


def _forms(X, conjugate, scatter):
    return np.einsum("bki,bki->bk", conjugate @ np.linalg.inv(scatter), X).real


def tyler(X):
    conjugate, columns, p = X.conj(), X.transpose(0, 2, 1), X.shape[-1]

    def step(scatter):
        new = columns / _forms(X, conjugate, scatter)[:, None] @ conjugate
        return new / np.einsum("bii->b", new)[:, None, None]

    scatter = _iterate(step, columns @ conjugate)
    return scatter / np.exp(np.linalg.slogdet(scatter)[1] / p)[:, None, None]


def huber(X, quantile=0.9):
    """With a joint location, for real rows."""
    count, p = X.shape[1:]
    corner = scipy.stats.chi2.ppf(quantile, p)
    consistency = scipy.stats.chi2.cdf(corner, p + 2) + corner * (1 - quantile) / p
    centred = X - X.mean(1, keepdims=True)

    def step(scatter):
        weights = np.minimum(1, corner / _forms(centred, centred, scatter))[:, None]
        new = centred.transpose(0, 2, 1) * weights @ centred / (count * consistency)
        pulls = np.sqrt(weights)
        centred[:] -= pulls @ centred / pulls.sum(2, keepdims=True)
        return new

    return _iterate(step, centred.transpose(0, 2, 1) @ centred / count)
