"""Densities and samplers."""

from functools import partial

import scipy.stats
import torch

import torch_ellip as te

from .harness import Row, short, with_backward
from .inputs import spd


def rows(device):
    for count, p, dtype in [
        (10000, 3, torch.float64),
        (2000, 16, torch.float64),
        (200, 64, torch.float64),
        (2000, 16, torch.float32),
        (1, 8, torch.float64),
    ]:
        center, n, target = spd(1, p, dtype, device)[0], 3.0 * p, count > 1
        ours = te.EllipticalWishart(n, center, te.Gaussian())
        theirs = torch.distributions.Wishart(center.new_tensor(n), center)
        S, size = ours.sample((count,)), f"{count} × {p} {short(dtype)}"
        yield Row(
            f"Wishart log_prob, {size}",
            partial(ours.log_prob, S),
            {"torch": partial(theirs.log_prob, S)},
            4 if target else 1,
            agree=1e-4,
        )
        peers = {
            "torch": partial(theirs.sample, (count,)),
            "scipy": partial(scipy.stats.wishart(n, center.cpu().numpy()).rvs, count),
        }
        yield Row(
            f"Wishart sample, {size}",
            partial(ours.sample, (count,)),
            peers,
            2 if target else 1,
            agree="random",
        )

    centers = spd(2000, 16, torch.float64, device)
    n = centers.new_tensor(40.0)
    laws = partial(te.EllipticalWishart, n), partial(torch.distributions.Wishart, n)
    uses = {
        "entropy": lambda law, center: law(center).entropy(),
        "log_prob": lambda law, center: law(center).log_prob(centers),
        "rsample": lambda law, center: law(center).rsample(),
    }
    for name, use in uses.items():
        ours, theirs = (with_backward(partial(use, law), centers) for law in laws)
        yield Row(
            f"Wishart {name} with backward, 2000 centres × 16",
            ours,
            {"torch": theirs},
            agree="random" if name == "rsample" else 1e-10,
        )
    real, both = (
        te.EllipticalWishart(40, spd(1, 16, dtype, device)[0], te.StudentT(5))
        for dtype in (torch.float32, torch.complex64)
    )
    yield Row(
        "t-Wishart sample and log_prob, 2000 × 16 complex64",
        lambda: both.log_prob(both.sample((2000,))),
        {"floor: real": lambda: real.log_prob(real.sample((2000,)))},
    )

    scatter = spd(1, 16, torch.float64, device)[0]
    student = te.Elliptical(scatter[0], scatter, te.StudentT(5))
    theirs = scipy.stats.multivariate_t(scatter[0].cpu().numpy(), scatter.cpu().numpy(), 5)
    X = student.sample((50000,))
    yield Row(
        "Student log_prob, 50000 × 16",
        partial(student.log_prob, X),
        {"scipy": partial(theirs.logpdf, X.cpu().numpy())},
        agree=1e-10,
    )
    yield Row(
        "Student sample, 50000 × 16",
        partial(student.sample, (50000,)),
        {"scipy": partial(theirs.rvs, 50000)},
        agree="random",
    )

    textures = torch.rand(100, dtype=torch.float64, device=device) + 0.1
    compound = te.CompoundGaussian(scatter[0], scatter, textures)
    normal = torch.distributions.MultivariateNormal(scatter[0], textures[:, None, None] * scatter)
    X = compound.sample((500,))
    yield Row(
        "CompoundGaussian log_prob, 500 × 100 × 16",
        partial(compound.log_prob, X),
        {"torch": lambda: normal.log_prob(X).sum(-1)},
        agree=1e-10,
    )
    yield Row(
        "CompoundGaussian sample, 500 × 100 × 16",
        partial(compound.sample, (500,)),
        {"torch": partial(normal.sample, (500,))},
        agree="random",
    )
    other = te.CompoundGaussian(scatter[1], scatter, 2 * textures)
    wider = torch.distributions.MultivariateNormal(scatter[1], 2 * normal.covariance_matrix)
    yield Row(
        "CompoundGaussian KL divergence, 100 × 16",
        partial(torch.distributions.kl_divergence, compound, other),
        {"torch": lambda: torch.distributions.kl_divergence(normal, wider).sum()},
        agree=1e-10,
    )
