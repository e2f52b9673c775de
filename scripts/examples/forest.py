"""Forest change: how well each test tells disturbed plots from the others, in Sentinel-1 series."""

import numpy as np
import scipy.stats
import torch
from real_data import load
from reporting import panels, print_table, save
from sklearn.metrics import roc_auc_score, roc_curve

import torch_ellip as te
from torch_ellip.diagnostics import change_test, omnibus_test

# Nine complex looks, as real degrees of freedom.
FREEDOM = 18


def run(data, output):
    plots = load("sentinel1_forest.npz", data)
    powers, disturbed = torch.tensor(plots["intensity"]).double(), plots["disturbed"]
    S, present = powers.diag_embed(), powers.isfinite().all(-1)
    found = omnibus_test(S, FREEDOM, sample_weight=present)
    halves = np.split(powers.numpy(), 2, 1)
    tests = {
        "omnibus_test": found,
        "omnibus_test, Tyler()": omnibus_test(S, FREEDOM, te.Tyler(), sample_weight=present),
        "change_test of the halves": change_test(*S.chunk(2, 1), FREEDOM, sample_weight=present),
    }
    scores = {name: test.statistic.numpy() for name, test in tests.items()}
    means = scipy.stats.ttest_ind(*map(np.log, halves), axis=1, nan_policy="omit")
    scores["SciPy's t test of the halves"] = np.square(means.statistic).sum(-1)
    print_table(["test", "AUC"], [[k, roc_auc_score(disturbed, x)] for k, x in scores.items()])

    figure, (curves, series) = panels(1, 2)
    for name, score in scores.items():
        curves.plot(*roc_curve(disturbed, score)[:2], label=name)
    curves.set(xlabel="false alarms", ylabel="hits")
    curves.legend()
    plot = int(found.statistic.argmax())
    series.plot(10 * powers[plot].log10(), ".", label=["VV", "VH"])
    series.axvline(int(found.change[plot]) - 0.5, color="black")
    series.set(title="the clearest change", xlabel="date", ylabel="dB")
    series.legend()
    save(figure, output, "forest")
