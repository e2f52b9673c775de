"""Layers in float32, forward and backward."""

import spd_learn.modules as theirs
import torch
from torch.nn import Linear, Sequential

from torch_ellip import Tyler
from torch_ellip import nn as ours

from .harness import OTHER, Row, with_backward
from .inputs import as_real, spd

# Our floor is relative, and our batch norm takes a robust centre.
AGREEMENT = {"ReEig": 1e-3, "BiMap": 1e-4, "batch norm": OTHER, "LogEig and Vectorize": 1e-3}
# With the target of a network that has batch norm.
SIZES = [(256, 22, 16, 5), (64, 64, 32, 3.5), (32, 128, 64, 2.5)]


def step(model, x):
    def call():
        model.zero_grad()
        model(x).square().sum().backward()

    return call


def networks(p_in, p_out, batch_norm, device):
    count = p_out * (p_out + 1) // 2
    mine = [
        ours.BiMap(p_in, p_out),
        ours.WishartBatchNorm(p_out),
        ours.ReEig(),
        ours.LogEig(),
        ours.Vectorize(),
    ]
    peer = [
        theirs.BiMap(p_in, p_out),
        theirs.SPDBatchNormMean(p_out),
        theirs.ReEig(1e-4),
        theirs.LogEig(),
    ]
    if not batch_norm:
        del mine[1], peer[1]
    return [Sequential(*layers, Linear(count, 4)).to(device) for layers in (mine, peer)]


def rows(device):
    for batch, p_in, p_out, goal in SIZES:
        size = f"({batch}, {p_in}, {p_out})"
        # With fewer samples than p_out every matrix is singular, so ReEig clamps.
        for case, samples in (("", 2 * p_in), (", clamping", p_out - 2)):
            x = spd(batch, p_in, torch.float32, device, samples)
            for batch_norm, label in ((True, "with"), (False, "without")):
                mine, peer = networks(p_in, p_out, batch_norm, device)
                target = (2 if device.type == "cuda" else goal) if batch_norm else 1
                yield Row(
                    f"network {label} batch norm, {size}{case}",
                    step(mine, x),
                    {"spd_learn": step(peer, x)},
                    target,
                    agree=OTHER,
                )
            if case:
                model, peer = (
                    ours.SPDNet([p_in, p_out], 4).to(device),
                    networks(p_in, p_out, True, device)[1],
                )
                yield Row(
                    f"SPDNet, {size}{case}",
                    step(model, x),
                    {"spd_learn": step(peer, x)},
                    2,
                    agree=OTHER,
                )
            y = spd(batch, p_out, torch.float32, device, samples)
            mine, peer = networks(p_in, p_out, True, device)
            mine[0].weight.data = peer[0].weight.detach().reshape_as(mine[0].weight).clone()
            alone = {"ReEig": (mine[2], peer[2], y)}
            if not case:
                alone |= {
                    "BiMap": (mine[0], peer[0], x),
                    "batch norm": (mine[1], peer[1], y),
                    "LogEig and Vectorize": (mine[3:5], peer[3], y),
                }
            for name, (own, other, value) in alone.items():
                yield Row(
                    f"{name}, {size}{case}",
                    with_backward(own, value),
                    {"spd_learn": with_backward(other, value)},
                    agree=AGREEMENT[name],
                    sort="Vectorize" in name,
                )

    x = spd(256, 8, torch.complex64, device)
    yield Row(
        "SPDNet, (256, 8, 6) complex64",
        step(ours.SPDNet([8, 6], 4, device=device, dtype=x.dtype), x),
        {"spd_learn on the real embedding": step(networks(16, 12, True, device)[1], as_real(x))},
        agree=OTHER,
    )

    signals = torch.randn(64, 22, 500, device=device)
    plain = with_backward(theirs.CovLayer(), signals)
    yield Row(
        "Covariance, 64 × 22 × 500",
        with_backward(ours.Covariance(), signals),
        {"spd_learn": plain},
        agree=3e-3,
    )
    yield Row(
        "Covariance(Tyler), 64 × 22 × 500",
        with_backward(ours.Covariance(Tyler()), signals),
        {"floor: sample covariance": plain},
    )
    x = spd(256, 16, torch.float32, device)
    yield Row(
        "ExpEig, 256 × 16",
        with_backward(ours.ExpEig(), x),
        {"spd_learn": with_backward(theirs.ExpEig(), x)},
        agree=1e-4,
    )
    sets = x.view(32, 8, 16, 16)
    yield Row(
        "WishartPool, 32 × 8 × 16",
        with_backward(ours.WishartPool(), sets),
        {"floor: mean": with_backward(lambda s: s.mean(1), sets)},
    )
    head, peer = (
        ours.WishartDiscriminant(16, 4).to(device),
        Sequential(theirs.LogEig(), Linear(136, 4)).to(device),
    )
    yield Row(
        "WishartDiscriminant, 256 × 16",
        with_backward(head, x),
        {"spd_learn LogEig, linear": with_backward(peer, x)},
        agree=OTHER,
    )
