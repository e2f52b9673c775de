"""Batch normalization: how far one oversized trial in 64 moves the outputs of the other 63."""

import torch
from reporting import panels, print_table, save

import torch_ellip as te

P, BATCH, SHOWN = 16, 64, 1e4
MANIFOLD = te.manifolds.PositiveDefinite()


def centred_on(mean):
    def normalize(x):
        whitener = te.linalg.invsqrtm(mean(x))
        return whitener @ x @ whitener

    return normalize


@torch.no_grad()
def run(data, output):
    center = MANIFOLD.random(P, P, dtype=torch.float64).data
    clean = te.EllipticalWishart(50, center).sample((BATCH,)) / 50
    layers = {
        "arithmetic mean": centred_on(lambda x: x.mean(0)),
        "Fréchet mean": centred_on(MANIFOLD.frechet_mean),
        "WishartBatchNorm": te.nn.WishartBatchNorm(P, dtype=torch.float64),
    }
    factors = [10.0**k for k in range(1, 9)]
    figure, ax = panels(1, 1, 5.2)
    rows = []
    for name, layer in layers.items():
        moves = {}
        for factor in factors:
            spoiled = torch.cat([clean[:1] * factor, clean[1:]])
            moves[factor] = float(MANIFOLD.dist(layer(clean)[1:], layer(spoiled)[1:]).mean())
        ax.loglog(factors, moves.values(), "o-", label=name)
        rows.append([name, moves[SHOWN]])
    ax.set(xlabel="size of the one trial", ylabel="affine-invariant distance moved")
    ax.legend()
    print_table(["centre", f"distance moved at {SHOWN:,.0f} times"], rows)
    save(figure, output, "batch_norm")
