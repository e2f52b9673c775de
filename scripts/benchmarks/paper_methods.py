"""The two papers' algorithms in pymanopt, with vectorized NumPy costs and gradients."""

import numpy as np
import pymanopt
from pymanopt.manifolds import (
    ComplexEuclidean,
    Positive,
    Product,
    SpecialHermitianPositiveDefinite,
    SymmetricPositiveDefinite,
)


class FisherCone(SymmetricPositiveDefinite):
    def __init__(self, p, alpha, beta):
        super().__init__(p)
        self.alpha, self.beta = alpha, beta

    def inner_product(self, point, a, b):
        inverse = np.linalg.inv(point)
        a, b = inverse @ a, inverse @ b
        return self.alpha * np.vdot(a.T, b) + self.beta * np.trace(a) * np.trace(b)

    def norm(self, point, vector):
        return np.sqrt(self.inner_product(point, vector, vector))

    def euclidean_to_riemannian_gradient(self, point, gradient):
        trace_weight = self.alpha + len(point) * self.beta
        along = self.beta / trace_weight * np.vdot(gradient, point)
        return (point @ gradient @ point - along * point) / self.alpha


def _minimize(manifold, cost, gradient, start, tolerance):
    wrap = pymanopt.function.numpy(manifold)
    problem = pymanopt.Problem(manifold, wrap(cost), euclidean_gradient=wrap(gradient))
    optimizer = pymanopt.optimizers.ConjugateGradient(verbosity=0, min_gradient_norm=tolerance)
    return optimizer.run(problem, initial_point=start).point


def wishart_center(S, n, nu):
    count, p, _ = S.shape
    d, flat = n * p, S.reshape(count, -1)
    fisher = nu / (nu + d + 2)
    alpha = n / 2 * (d + 2 * fisher) / (d + 2)

    def cost(center):
        q = flat @ np.linalg.inv(center).ravel()
        return n / 2 * np.linalg.slogdet(center)[1] + (nu + d) / 2 * np.log1p(q / nu).mean()

    def gradient(center):
        inverse = np.linalg.inv(center)
        weights = (nu + d) / (nu + flat @ inverse.ravel())
        return inverse @ (n * center - (weights @ flat).reshape(p, p) / count) @ inverse / 2

    manifold = FisherCone(p, alpha, (n / 2 * fisher - alpha) / p)
    return _minimize(manifold, cost, gradient, S.mean(0) / n, 1e-6)


def compound_scatter(X, floor):
    n, p = X.shape

    def misfit(location, scatter):
        centred = X - location
        solved = centred @ np.linalg.inv(scatter).T
        return solved, np.einsum("ij,ij->i", centred.conj(), solved).real + floor

    def cost(location, textures, scatter):
        tau = textures[:, 0]
        return (p * np.log(tau) + misfit(location, scatter)[1] / tau).sum()

    def gradient(location, textures, scatter):
        tau = textures[:, 0]
        solved, t = misfit(location, scatter)
        weighed = solved / tau[:, None]
        return -2 * weighed.sum(0), ((p - t / tau) / tau)[:, None], -weighed.T @ solved.conj()

    mean, covariance = X.mean(0), np.cov(X.T)
    shape = covariance / np.linalg.det(covariance).real ** (1 / p)
    start = [mean, misfit(mean, shape)[1][:, None] / p, shape]
    manifold = Product([ComplexEuclidean(p), Positive(n, 1), SpecialHermitianPositiveDefinite(p)])
    return _minimize(manifold, cost, gradient, start, 1e-6)[2]
