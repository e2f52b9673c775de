"""Sea clutter: the signal-to-clutter ratio, in dB, at which the ANMF finds half the targets."""

import numpy as np
import torch
from pyriemann.geometry.covariance import covariance_mest
from real_data import load
from reporting import panels, print_table, save

import torch_ellip as te
from torch_ellip.detection import anmf

PULSES, GUARD, COUNTS, RATE = 16, 2, (8, 20, 32), 0.01
# A row for each Doppler frequency, and an axis for the cells.
STEERING = torch.fft.ifft(torch.eye(PULSES, dtype=torch.complex128), norm="forward")[:, None]
OPTIONS = {
    "Tyler": {},
    '"auto"': {"shrinkage": "auto"},
    '"nonlinear"': {"shrinkage": "nonlinear"},
    "Toeplitz": {"structure": te.structures.Toeplitz()},
}


def cells_and_neighbours(pulses, count):
    blocks, side = pulses.view(-1, PULSES), torch.arange(count // 2) + GUARD + 1
    places = torch.arange(side[-1], len(blocks) - side[-1], 2)
    return blocks[places], blocks[places[:, None] + torch.cat([-side, side])]


def needed_ratio(cells, fit, power):
    """By bisection at each Doppler frequency, against the cells' own threshold."""
    threshold = anmf(cells, STEERING, fit).statistic.quantile(1 - RATE, 1, keepdim=True)
    phases = torch.exp(2j * np.pi * torch.rand(len(cells), 1))
    middle = torch.zeros(PULSES, 1, 1)
    for step in 32 / 2 ** np.arange(12):
        targets = (power * 10 ** (middle / 10)).sqrt() * phases * STEERING
        hits = (anmf(cells + targets, STEERING, fit).statistic > threshold).double().mean(1)
        middle += torch.where(hits > 0.5, -step, step)[:, None, None]
    return middle.flatten()


def by_pyriemann(neighbours):
    """Its Tyler estimates, as fits of one matrix each."""
    options = {"tol": 1e-4, "n_iter_max": 500, "assume_centered": True}
    found = [covariance_mest(x.T, "tyl", **options) for x in neighbours.cdouble().numpy()]
    return te.fit_elliptical(torch.linalg.cholesky(torch.tensor(np.stack(found))).mT, location=0)


def run(data, output):
    pulses, rows = torch.tensor(load("ipix_clutter.npz", data)["x"]), []
    power = pulses.abs().square().mean()
    figure, axes = panels(1, len(COUNTS), sharey=True)
    for ax, count in zip(axes, COUNTS):
        cells, neighbours = cells_and_neighbours(pulses, count)
        for index, (name, options) in enumerate(OPTIONS.items()):
            if not options and count <= PULSES:
                continue
            fit = te.fit_elliptical(neighbours, te.Tyler(), 0, **options)
            ratios = needed_ratio(cells, fit, power)
            some = te.fit_elliptical(neighbours[::16], te.Tyler(), 0, **options)
            alarms = (anmf(cells[::16], STEERING, some).p_value <= RATE).double().mean()
            rows.append([count, name, f"{ratios.mean():.1f}", f"{alarms:.1%}"])
            ax.plot(np.arange(-8, 8) / 16, ratios.roll(8), color=f"C{index}", label=name)
        if count > PULSES:
            ratios = needed_ratio(cells, by_pyriemann(neighbours), power)
            rows.append([count, "pyriemann's Tyler", f"{ratios.mean():.1f}", ""])
        ax.set(title=f"{count} neighbours", xlabel="Doppler frequency")
    axes[0].set(ylabel="dB to detect half")
    axes[-1].legend()
    print_table(["n", "scatter", "dB", "p-values below 1%"], rows)
    save(figure, output, "clutter")
