"""Networks: held-out accuracy over five seeds, with clean and with corrupted training data."""

import numpy as np
import spd_learn.modules as theirs
import torch
from benchmarks.inputs import as_real
from real_data import polsar_split, ssvep_splits
from reporting import panels, print_table, save

import torch_ellip as te

SEEDS, STEPS, RATE = range(5), 100, 0.01
CORRUPTED_SHARE = 0.1


def peer_network(sizes, classes):
    p = sizes[1]
    layers = theirs.BiMap(*sizes), theirs.SPDBatchNormMean(p), theirs.ReEig(), theirs.LogEig()
    return torch.nn.Sequential(*layers, torch.nn.Linear(p * (p + 1) // 2, classes))


def corrupted(X):
    """Give some trials an artefact of rank 1, with 100 to 10,000 times the trial's power."""
    chosen = torch.randperm(len(X))[: round(CORRUPTED_SHARE * len(X))]
    pattern = torch.randn(len(chosen), X.shape[-1], 1, dtype=X.dtype)
    pattern = pattern / pattern.norm(dim=1, keepdim=True)
    power = X[chosen].diagonal(0, 1, 2).real.sum(-1) * 100 ** (1 + torch.rand(len(chosen)))
    return X.index_add(0, chosen, power[:, None, None] * (pattern @ pattern.mH))


def trained(model, X, y):
    optimizer = te.optim.RiemannianAdam(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(X), y).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def accuracy(model, X, y, test, truth):
    return float((trained(model, X, y)(test).argmax(-1) == truth).double().mean())


def both_accuracies(split, sizes, corrupt):
    X, y, test, truth = map(torch.as_tensor, split)
    # spd_learn's threshold is absolute, so both get data of unit scale.
    unit = X.diagonal(0, 1, 2).real.median()
    X, test, classes = (corrupted(X) if corrupt else X) / unit, test / unit, int(y.max()) + 1
    ours = te.nn.SPDNet(sizes, classes, dtype=X.dtype)
    peer = peer_network([size * (1 + X.is_complex()) for size in sizes], classes)
    return accuracy(ours, X, y, test, truth), accuracy(peer, as_real(X), y, as_real(test), truth)


def run(data, output):
    tasks = {
        "SSVEP, 24 to 16": (lambda seed: ssvep_splits(data), [24, 16]),
        "PolSAR, 3 to 3": (lambda seed: [polsar_split(data, seed)], [3, 3]),
    }
    figure, axes = panels(1, 2)
    rows = []
    for ax, (name, (splits, sizes)) in zip(axes, tasks.items()):
        for corrupt, case in enumerate(("clean", "corrupted")):
            scores = []
            for seed in SEEDS:
                torch.manual_seed(seed)
                scores.append(
                    np.mean([both_accuracies(s, sizes, corrupt) for s in splits(seed)], 0)
                )
            columns = np.transpose(scores)
            rows.append([name, case, *(f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in columns)])
            for index, x in enumerate(columns):
                ax.plot(np.full(len(x), corrupt + 0.2 * index - 0.1), x, "o", color=f"C{index}")
        ax.set(title=name, ylabel="held-out accuracy", xlim=(-0.5, 1.5))
        ax.set_xticks([0, 1], ["clean", "corrupted"])
    axes[0].legend(["SPDNet", "spd_learn"])
    print_table(["data", "training set", "SPDNet", "spd_learn"], rows)
    save(figure, output, "network")
