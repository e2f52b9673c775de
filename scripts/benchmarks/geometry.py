"""Manifold methods, optimizers and matrix functions."""

from functools import partial

import spd_learn.functional as spd_learn
import torch
from pyriemann.geometry.base import logm
from pyriemann.geometry.distance import distance_riemann, pairwise_distance
from pyriemann.geometry.geodesic import geodesic_riemann
from pyriemann.geometry.mean import mean_riemann

import torch_ellip as te

from .harness import Row, short, with_backward
from .inputs import spd
from .peers import geoopt

SHAPES = [(4096, 3), (1000, 8), (256, 22), (200, 32), (64, 64)]
OURS, THEIRS = te.manifolds.PositiveDefinite(), geoopt.SymmetricPositiveDefinite()


def target(count, p, small, large):
    """One for p up to 32, and one for p = 64."""
    return 1 if (count, p) not in SHAPES else small if p <= 32 else large


def adam_step(manifold, x, gradient):
    parameter = geoopt.ManifoldParameter(x.clone(), manifold)
    optimizer = geoopt.optim.RiemannianAdam([parameter], lr=1e-3)

    def call():
        parameter.grad = gradient.clone()
        optimizer.step()
        return parameter.detach().clone()

    return call


def manifold_rows(device):
    for count, p in [*SHAPES, (1, 8), (1, 22), (5, 40), (32, 128), (1, 256)]:
        x, y = (spd(count, p, torch.float32, device, 4 * p) for _ in range(2))
        u, v = (y - x) / 4, x - y.flip(0) / 2
        calls = {"dist": (x, y), "logmap": (x, y), "expmap": (x, u), "transp": (x, y, v)}
        others = {"inner": (x, u, v), "norm": (x, u), "retr": (x, u), "retr_transp": (x, u, v)}
        others |= {"egrad2rgrad": (x, v), "proju": (x, v), "projx": (x,)}
        for name, arguments in (calls | (others if p in (8, 22) else {})).items():
            yield Row(
                f"{name}, {count} × {p}",
                partial(getattr(OURS, name), *arguments),
                {"geoopt": partial(getattr(THEIRS, name), *arguments)},
                target(count, p, 10, 4) if name in calls else 1,
                agree="another transport" if name == "retr_transp" else 1e-3,
            )
        yield Row(
            f"RiemannianAdam step, {count} × {p}",
            adam_step(OURS, x, v),
            {"geoopt": adam_step(THEIRS, x, v)},
            target(count, p, 6, 4),
            agree=1e-3,
        )

    x, y = (spd(256, 22, torch.float64, device) for _ in range(2))
    yield Row(
        "dist with backward, 256 × 22 float64",
        with_backward(OURS.dist, x, y),
        {"geoopt": with_backward(THEIRS.dist, x, y)},
        agree=1e-8,
    )
    fisher = te.manifolds.EllipticalWishartManifold(50, te.StudentT(5))
    yield Row(
        "Fisher dist, 256 × 22 float64",
        partial(fisher.dist, x, y),
        {"geoopt": partial(THEIRS.dist, x, y)},
        agree="another metric",
    )
    x, y = (spd(4096, 3, torch.complex128, device) for _ in range(2))
    yield Row(
        "dist, 4096 × 3 complex128",
        partial(OURS.dist, x, y),
        {"pyriemann": partial(distance_riemann, x.cpu().numpy(), y.cpu().numpy())},
        agree=1e-8,
    )

    yield Row(
        "geodesic, 4096 × 3 complex128",
        partial(OURS.geodesic, 0.3, x, y),
        {"pyriemann": partial(geodesic_riemann, x.cpu().numpy(), y.cpu().numpy(), 0.3)},
        agree=1e-8,
    )
    yield Row(
        "random, 256 × 22",
        partial(OURS.random, 256, 22, 22, device=device),
        {"geoopt": partial(THEIRS.random, 256, 22, 22, device=device)},
        agree="random",
    )

    for count, p, dtype in [
        *((*shape, dtype) for shape in SHAPES for dtype in (torch.float32, torch.float64)),
        (1000, 3, torch.complex128),
        (10, 4, torch.float64),
    ]:
        points, single = spd(count, p, dtype, device), dtype == torch.float32
        yield Row(
            f"Fréchet mean, {count} × {p} {short(dtype)}",
            partial(OURS.frechet_mean, points),
            {
                "pyriemann": partial(
                    mean_riemann, points.cpu().numpy(), tol=1e-5 if single else 1e-8
                )
            },
            target(count, p, 10, 4),
            agree=1e-4 if single else 1e-6,
        )


def ill_conditioned_rows(device):
    """Conditions of 1e4, as EEG has. In float32 the peers lose such pairs, so they get float64."""
    x, y = (spd(256, 22, torch.float32, device, 88) for _ in range(2))
    bases = torch.linalg.qr(torch.randn(2, 256, 22, 22, device=device)).Q
    hard = (bases * torch.logspace(-4, 0, 22, device=device)) @ bases.mT
    for label, count in (("one pair in 16", 16), ("every pair", 256)):
        pair = [torch.cat([a[:count], b[count:]]) for a, b in zip((hard + hard.mT) / 2, (x, y))]
        for name in ("dist", "logmap"):
            yield Row(
                f"{name}, 256 × 22, {label} ill-conditioned",
                partial(getattr(OURS, name), *pair),
                {"geoopt, float64": partial(getattr(THEIRS, name), *(z.double() for z in pair))},
                2,
                agree=1e-4,
            )


def pairwise_rows(device):
    for rows, columns, p, dtype in [
        (400, 600, 3, torch.float64),
        (100, 200, 22, torch.float64),
        (100, 200, 22, torch.float32),
        (200, None, 22, torch.float64),
        (200, 300, 8, torch.complex128),
        (30, 50, 64, torch.float64),
    ]:
        sets = [spd(count, p, dtype, device) for count in (rows, columns) if count]
        yield Row(
            f"pairwise_dist, {rows} × {columns or 'themselves'} × {p} {short(dtype)}",
            partial(OURS.pairwise_dist, *sets),
            {"pyriemann": partial(pairwise_distance, *(x.cpu().numpy() for x in sets))},
            20,
            agree=1e-4 if dtype == torch.float32 else 1e-8,
        )


def other_manifold_rows(device):
    """An Adam step uses a manifold's gradient, metric, retraction and transport."""
    ours, flat = te.manifolds, geoopt.Euclidean()
    compound = ours.CompoundGaussianManifold(10, 100)
    product = geoopt.ProductManifold((flat, 10), (flat, 100), (THEIRS, (10, 10)))
    cases = {
        "Stiefel": (ours.Stiefel(), "geoopt", geoopt.EuclideanStiefel(), (64, 32)),
        "UnitDeterminant": (ours.UnitDeterminant(), "geoopt's SPD", THEIRS, (256, 22, 22)),
        "ComplexEuclidean": (ours.ComplexEuclidean(), "floor: Euclidean", flat, (256, 256)),
        "Positive": (ours.Positive(), "floor: Euclidean", flat, (256, 256)),
        "CompoundGaussianManifold": (compound, "geoopt's product", product, (200, 210)),
    }
    for name, (manifold, label, peer, shape) in cases.items():
        x = manifold.random(*shape, device=device).data
        gradient = manifold.proju(x, torch.randn_like(x))
        yield Row(
            f"RiemannianAdam step, {name} {' × '.join(map(str, shape))}",
            adam_step(manifold, x, gradient),
            {label: adam_step(peer, x, gradient)},
            agree="another manifold",
        )


def function_rows(device):
    pairs = {
        "logm": (te.linalg.logm, spd_learn.matrix_log.apply),
        "expm": (te.linalg.expm, spd_learn.matrix_exp.apply),
        "sqrtm": (te.linalg.sqrtm, spd_learn.matrix_sqrt.apply),
        "invsqrtm": (te.linalg.invsqrtm, spd_learn.matrix_inv_sqrt.apply),
        "powm": (lambda x: te.linalg.powm(x, 0.3), lambda x: spd_learn.matrix_power.apply(x, 0.3)),
    }
    for count, p in [*SHAPES, (4096, 2), (1, 8), (1, 22), (5, 40), (32, 128), (1, 256)]:
        x = spd(count, p, torch.float32, device, 4 * p)
        for name, (ours, theirs) in pairs.items():
            if (count, p) in SHAPES or name == "logm":
                yield Row(
                    f"{name} with backward, {count} × {p}",
                    with_backward(ours, x),
                    {"spd_learn": with_backward(theirs, x)},
                    target(count, p, 5, 2.5),
                    agree=1e-3,
                )


def complex_function_rows(device):
    """spd_learn is wrong on complex input, so the peer is pyriemann, which has no gradient."""
    for count, p in SHAPES:
        x = spd(count, p, torch.complex128, device)
        yield Row(
            f"logm, {count} × {p} complex128",
            partial(te.linalg.logm, x),
            {"pyriemann": partial(logm, x.cpu().numpy())},
            agree=1e-8,
        )


def rayleigh(make_optimizer, matrix, start):
    """Minimize a Rayleigh quotient on geoopt's sphere, to 1e-9."""
    x = geoopt.ManifoldParameter(start.clone(), geoopt.Sphere())
    optimizer, least = make_optimizer([x]), torch.linalg.eigvalsh(matrix)[0]

    def closure():
        optimizer.zero_grad()
        loss = x @ matrix @ x
        loss.backward()
        return loss.item()

    for _ in range(2000):
        if closure() - least < 1e-9:
            break
        optimizer.step(closure)
    return x.detach() @ matrix @ x.detach()


def rows(device):
    yield from manifold_rows(device)
    yield from ill_conditioned_rows(device)
    yield from pairwise_rows(device)
    yield from other_manifold_rows(device)
    yield from function_rows(device)
    yield from complex_function_rows(device)
    matrix = spd(1, 100, torch.float64, device)[0]
    start = torch.nn.functional.normalize(torch.randn_like(matrix[0]), dim=0)
    theirs = partial(geoopt.optim.RiemannianLineSearch, cg_method="pr")
    yield Row(
        "RiemannianCG on a sphere, p = 100",
        partial(rayleigh, te.optim.RiemannianCG, matrix, start),
        {"geoopt": partial(rayleigh, theirs, matrix, start)},
        agree=1e-6,
    )
