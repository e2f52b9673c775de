"""Domains: from raw SSVEP epochs, train on five subjects and test on the sixth."""

import numpy as np
import spd_learn.models
import torch
from real_data import ssvep_epochs, ssvep_recordings
from reporting import print_table
from torch.nn import Conv2d, Flatten, Sequential, Unflatten

import torch_ellip as te

SEEDS, STEPS, RATE = range(2), 200, 0.003
# A batch takes this many recordings, and this many trials of each.
RECORDINGS, TRIALS = 5, 12


class Network(torch.nn.Module):
    """TSMNet (Kobler, Hirayama, Zhao and Kawanabe, 2022): learned filters, then an SPD network."""

    def __init__(self, channels, classes, dispersion):
        super().__init__()
        self.covariances = Sequential(
            Unflatten(1, (1, channels)),
            Conv2d(1, 4, (1, 25), padding="same", padding_mode="reflect"),
            Conv2d(4, 40, (channels, 1)),
            Flatten(2),
            te.nn.Covariance(),
        )
        self.spd = te.nn.SPDNet([40, 20], classes, dispersion=dispersion)

    def forward(self, epochs, domains=None):
        return self.spd(self.covariances(epochs), domains)

    def adapt(self, epochs, domains):
        self.spd.adapt(self.covariances(epochs), domains)


def trained(model, X, y, recordings, by_domain):
    optimizer = te.optim.RiemannianAdam(model.parameters(), lr=RATE)
    members = torch.stack([(recordings == x).nonzero()[:, 0] for x in recordings.unique()])
    for _ in range(STEPS):
        chosen = members[torch.randperm(len(members))[:RECORDINGS]]
        rows = chosen.gather(1, torch.rand(chosen.shape).argsort()[:, :TRIALS]).flatten()
        logits = model(X[rows], recordings[rows]) if by_domain else model(X[rows])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, y[rows]).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def accuracy(make, by_domain, X, y, recordings, held):
    model = trained(make(), X[~held], y[~held], recordings[~held], by_domain)
    if by_domain:
        model.adapt(X[held], recordings[held])
    logits = model(X[held], recordings[held]) if by_domain else model(X[held])
    return float((logits.argmax(-1) == y[held]).double().mean())


NETWORKS = {
    "spd_learn's TSMNet": (lambda: spd_learn.models.TSMNet(n_chans=8, n_outputs=4), False),
    "ours, one centre": (lambda: Network(8, 4, False), False),
    "ours, with domains": (lambda: Network(8, 4, False), True),
    "ours, with domains and dispersion": (lambda: Network(8, 4, True), True),
}


def run(data, output):
    y, subjects, recordings = map(torch.as_tensor, ssvep_recordings(data)[1:])
    X, rows = torch.tensor(ssvep_epochs(data), dtype=torch.float32), []
    # spd_learn's threshold is absolute, so all get data of unit scale.
    X /= X.std()
    for name, network in NETWORKS.items():
        scores = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            folds = subjects == subjects.unique()[:, None]
            scores.append([accuracy(*network, X, y, recordings, held) for held in folds])
        rows.append([name, np.mean(scores), *np.mean(scores, 0)])
    print_table(["network", "mean", *(f"subject {k + 1}" for k in subjects.unique())], rows)
