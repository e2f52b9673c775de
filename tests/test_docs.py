"""The manual runs, and so does the demo."""

import doctest
import re
import sys

import api_reference
import demo
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from page_figures import run_page, snippets
from support import C128, DATA, ROOT, array, free_port, matrices, real_data

import torch_ellip as te

pytestmark = pytest.mark.host

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


@pytest.mark.parametrize("name", [name for name, path in PAGES.items() if snippets(path)])
def test_snippets_run_in_order(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "RANK": 0, "WORLD_SIZE": 1}
    for key, value in launch.items():
        monkeypatch.setenv(key, str(value))
    plt.switch_backend("agg")
    namespace = run_page(PAGES[name])
    plt.close("all")
    assert "te" in namespace


@pytest.mark.parametrize("path", PAGES.values(), ids=PAGES)
def test_links_lead_to_files(path):
    targets = re.findall(r"\]\(([\w./-]+)[#)]", path.read_text("utf-8"))
    assert [target for target in targets if not (path.parent / target).exists()] == []


PUBLIC = {name: x for _, members in api_reference.public() for name, x in members.items()}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(name):
    plt.switch_backend("agg")
    names = {"np": np, "torch": torch, "te": te}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    plt.close("all")
    assert attempted and not failed


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page()


@pytest.fixture
def run_demo(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo.py", *map(str, arguments)])
        demo.main()
        return capsys.readouterr().out

    return run


def likelihoods(output):
    return [float(x) for x in re.findall(r"Wishart +(\S+) +\(n =", output)]


def test_demo_on_simulated_matrices(run_demo):
    robust, plain = likelihoods(run_demo())
    assert robust > plain + 10


@pytest.mark.parametrize("options", [[], ["-n", 10], ["--means", "--nu", 4]])
@pytest.mark.parametrize("save", [np.save, np.savez])
def test_demo_finds_the_outlier_in_a_file(save, options, run_demo, tmp_path):
    S = array(matrices(5, 8, 3, dtype=C128))
    S[3, 2] *= 1e4
    save(tmp_path / "data", S)
    output = run_demo(*tmp_path.iterdir(), *options)
    assert "converged   1 of 1" in output and re.search(r"most unusual.*\n +\[3, 2\]", output)


@pytest.mark.parametrize("name", ["ssvep/subject01.npz", "polsar_sanfrancisco.npz"])
def test_demo_on_real_data(name, run_demo):
    real_data(name).close()
    robust, plain = likelihoods(run_demo(DATA / name))
    assert robust > plain


@pytest.mark.parametrize(
    ("data", "message"),
    [(np.ones((3, 3, 9)), "matrices last"), (np.full((4, 2, 2), np.nan), r"C\[0\] holds NaN")],
)
def test_demo_explains_bad_input(data, message, run_demo, tmp_path):
    np.save(tmp_path / "data", data)
    with pytest.raises(SystemExit, match=message):
        run_demo(tmp_path / "data.npy")
