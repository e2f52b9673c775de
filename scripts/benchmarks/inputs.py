"""Simulated inputs."""

import torch

import torch_ellip as te

F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128
STUDENT = te.StudentT(5)


def spd(count, p, dtype, device, samples=None):
    x = torch.randn(count, p, samples or 2 * p, dtype=dtype, device=device)
    x = x @ x.mH / x.shape[-1]
    return (x + x.mH) / 2


def matrices(sets, count, p, n, dtype, device):
    return te.EllipticalWishart(n, spd(1, p, dtype, device)[0], STUDENT).sample((sets, count))


def vectors(sets, count, p, dtype, device):
    scatter = spd(1, p, dtype, device)[0]
    return te.Elliptical(torch.zeros_like(scatter[0]), scatter, STUDENT).sample((sets, count))


def as_real(x):
    """The real embedding of complex matrices, for a peer that takes only real ones."""
    if not x.is_complex():
        return x
    return torch.cat([torch.cat([x.real, -x.imag], -1), torch.cat([x.imag, x.real], -1)], -2)
