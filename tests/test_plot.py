import matplotlib
import pytest
from support import STUDENT, assert_close, matrices

import torch_ellip as te


@pytest.mark.host
def test_plots_draw_the_fit():
    matplotlib.use("Agg")
    from torch_ellip import plot

    S = matrices(50, 3)
    fit = te.fit_wishart(S, 10, STUDENT, keep_history=True)
    assert_close(plot.weights(fit).lines[0].get_ydata(), fit.weights, 1e-15)
    assert_close(plot.convergence(fit).lines[0].get_ydata(), fit.history, 1e-15)
    assert_close(*plot.quantiles(S, fit).lines[0].get_data(), 0.3)
    plot.plt.close("all")


@pytest.mark.host
def test_a_robust_centre_shows_its_sizes():
    matplotlib.use("Agg")
    from torch_ellip import plot

    fit = te.fit_center(matrices(50, 3))
    assert_close(plot.weights(fit).lines[0].get_ydata(), fit.sizes, 1e-12)
