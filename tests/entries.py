"""Every public way in, as a function from an array to one array of results."""

import numpy as np
import torch
from support import STUDENT, array

import torch_ellip as te
from torch_ellip import diagnostics, nn, sklearn


def labels(S):
    return np.arange(len(S)) % 2


def tensor(x):
    return torch.as_tensor(x)


# From matrices (K, p, p) to a matrix, or matrices, in the same units.
CENTRES = {
    "fit_wishart": lambda S: te.fit_wishart(S, 10, STUDENT).center,
    "Gaussian": lambda S: te.fit_wishart(S, 10).center,
    "cg": lambda S: te.fit_wishart(S, 10, STUDENT, method="cg").center,
    "adam": lambda S: te.fit_wishart(S, 10, STUDENT, method="adam").center,
    "unknowns": lambda S: te.fit_wishart(S, None, te.StudentT()).center,
    "fit_center": lambda S: te.fit_center(S).center,
    "BetaPrime": lambda S: te.fit_wishart(S, 10, te.BetaPrime(3, 2)).center,
    "frechet_mean": lambda S: te.manifolds.PositiveDefinite().frechet_mean(S),
    "WishartPool": lambda S: nn.WishartPool()(S),
    "ReEig": lambda S: nn.ReEig(0.3)(S),
    "sqrtm": lambda S: (root := te.linalg.sqrtm(S)) @ root,
}
# From matrices to numbers that no congruence changes.
MODELS = {
    "classifier": lambda S: sklearn.CovarianceClassifier().fit(S, labels(S)).predict_proba(S),
    "detector": lambda S: sklearn.ArtefactDetector().fit(S).score_samples(S),
    "TangentSpace": lambda S: np.linalg.norm(sklearn.TangentSpace().fit_transform(S), axis=1),
    "Recenter": lambda S: np.linalg.norm(sklearn.Recenter().fit_transform(S), axis=(1, 2)),
    "discriminant": lambda S: (
        sklearn.WishartDiscriminantAnalysis().fit(S, labels(S)).predict_proba(S)
    ),
    "mixture": lambda S: sklearn.WishartMixture(2, random_state=0).fit(S).score_samples(S),
}
DECISIONS = MODELS | {
    "outliers": lambda S: diagnostics.outlier_p_values(S, te.fit_wishart(S, 10, STUDENT)),
    "outliers of a centre": lambda S: diagnostics.outlier_p_values(S, te.fit_center(S)),
    "default change_test": lambda S: diagnostics.change_test(S[:9], S[9:], 10).statistic,
    "change_test": lambda S: diagnostics.change_test(S[:9], S[9:], 10, STUDENT).statistic,
}
# From rows (n, p) to a scatter in their units squared.
SCATTERS = {
    "Gaussian": lambda X: te.fit_elliptical(X).scatter,
    "Student": lambda X: te.fit_elliptical(X, te.StudentT()).scatter,
    "cg": lambda X: te.fit_elliptical(X, STUDENT, method="cg").scatter,
    "Tyler": lambda X: te.fit_elliptical(X, te.Tyler()).scaled_scatter(),
    "Tyler at the mean": lambda X: te.fit_elliptical(X, te.Tyler(), "mean").scaled_scatter(),
    "Huber": lambda X: te.fit_elliptical(X, te.Huber()).scatter,
    "compound": lambda X: te.fit_compound_gaussian(X).scaled_scatter(),
    "EllipticalCovariance": lambda X: sklearn.EllipticalCovariance().fit(X).covariance_,
}
# From signals (N, channels, times) to covariances.
SIGNALS = {
    "Covariance": lambda X: nn.Covariance()(X),
    "Covariance(Tyler)": lambda X: nn.Covariance(te.Tyler())(X),
    "Covariances": lambda X: sklearn.Covariances().transform(X),
    "compound": lambda X: sklearn.Covariances("compound").transform(X),
}


def windows(image):
    return array(te.fit_windows(image, 5, STUDENT).scatter)
