"""Portfolios: the yearly volatility, in %, of the minimum-variance portfolio of the last n days."""

import numpy as np
import torch
from real_data import load
from reporting import panels, print_table, save
from sklearn.covariance import OAS, LedoitWolf

import torch_ellip as te

HOLD, YEAR = 21, 252
# Days, and stocks.
CASES = (60, 50), (120, 50), (60, 100), (100, 100), (252, 100), (60, 200), (120, 200), (252, 200)


def peer(make):
    return lambda X: torch.tensor(np.stack([make().fit(x).covariance_ for x in X.numpy()]))


def ours(**options):
    return lambda X: te.fit_elliptical(X, te.Huber(), **options).scatter


ESTIMATORS = {
    "LedoitWolf": peer(LedoitWolf),
    "OAS": peer(OAS),
    '"auto"': ours(shrinkage="auto"),
    '"nonlinear"': ours(shrinkage="nonlinear"),
    "Factor(5)": ours(structure=te.structures.Factor(5)),
}


def volatility(returns, days, estimate):
    starts = range(YEAR, len(returns) - HOLD + 1, HOLD)
    covariances = estimate(torch.stack([returns[t - days : t] for t in starts]))
    weights = torch.linalg.solve(covariances, torch.ones_like(covariances[..., :1]))
    gains = torch.stack([returns[t : t + HOLD] for t in starts]) @ (weights / weights.sum(1, True))
    return 100 * YEAR**0.5 * float(gains.std())


def run(data, output):
    returns = torch.tensor(load("sp500_returns.npz", data)["R"]).double()
    found = np.array(
        [[volatility(returns[:, :p], n, f) for f in ESTIMATORS.values()] for n, p in CASES]
    )
    ratios = found / found[:, :1]
    rows = [[*case, *(f"{x:.2f}" for x in row)] for case, row in zip(CASES, found)]
    print_table(["days", "stocks", *ESTIMATORS], [*rows, ["mean ratio", "", *ratios.mean(0)]])
    figure, ax = panels(1, 1, 7)
    ax.plot(ratios, "o-", label=list(ESTIMATORS))
    ax.set_xticks(range(len(CASES)), [f"{n} × {p}" for n, p in CASES])
    ax.set(xlabel="days × stocks", ylabel="volatility over LedoitWolf's")
    ax.legend()
    save(figure, output, "portfolio")
