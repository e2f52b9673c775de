"""The package as a whole: its layers, its import, and its installation."""

import ast
import graphlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from support import ROOT

import torch_ellip as te

pytestmark = pytest.mark.host

LAYERS = [
    {"errors", "kernels"},
    {"_arrays", "_geoopt", "_precision", "_typing"},
    {"families", "linalg"},
    {"solver"},
    {"manifolds"},
    {"distributions", "optim"},
    {"fitting"},
    {"estimators", "structures"},
    {"models", "detection"},
    {"nn", "sklearn", "diagnostics"},
    {"plot"},
    {"__init__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports():
    """Each module's imports from the package, as tuples of names."""
    graph = {}
    for path in (ROOT / "torch_ellip").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        targets = graph[parts] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                for module in [node.module] if node.module else [x.name for x in node.names]:
                    package = ".".join(parts[:-1])
                    name = importlib.util.resolve_name("." * node.level + module, package)
                    found = tuple(name.split("."))
                    targets.add((*found, "__init__") if ROOT.joinpath(*found).is_dir() else found)
    return graph


def test_imports_point_only_down_and_form_no_circle():
    graph = imports()
    for module, targets in graph.items():
        for target in targets:
            assert target[1] == module[1] or LEVELS[target[1]] < LEVELS[module[1]], (module, target)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_kernels_know_nothing_of_torch():
    for path in (ROOT / "torch_ellip" / "kernels").rglob("*.py"):
        assert not re.search(r"^\s*(import|from) torch", path.read_text(encoding="utf-8"), re.M)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


IMPORT = """
import sys, warnings, scipy.special, torch

def state():
    return (
        torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(),
        torch.is_grad_enabled(), torch.get_float32_matmul_precision(),
        torch.get_rng_state().tolist(), torch.distributions.Distribution._validate_args,
        torch.are_deterministic_algorithms_enabled(), torch.serialization.get_safe_globals(),
    )

before, filters = state(), list(warnings.filters)
import torch_ellip
assert state() == before and warnings.filters == filters
assert not {"sklearn", "matplotlib", "numba", "llvmlite"} & set(sys.modules)
"""


def test_importing_changes_nothing_and_warns_of_nothing():
    assert not run(sys.executable, "-W", "error", "-c", IMPORT).stderr


def required_distributions(name):
    """``name``'s dependencies without extras, and theirs."""
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield importlib.metadata.distribution(requirement.name)
            yield from required_distributions(requirement.name)


MAIN_JOB = """
import importlib.util, torch, torch_ellip as te
assert not any(map(importlib.util.find_spec, ("sklearn", "matplotlib", "pyriemann")))
center = torch.eye(3, dtype=torch.complex128)
S = te.EllipticalWishart(10, center, te.StudentT(5)).sample((2000,))
assert (te.fit_wishart(S, None, te.StudentT()).center - center).abs().max() < 0.3
print(te.__file__)
"""


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_installed_elsewhere_with_only_its_requirements(how, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "torch_ellip", source / "torch_ellip")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-build-isolation", "--no-index"),
    )
    if how == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (origin,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *command)
        origin = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, origin)
    assert (site / "torch_ellip" / "py.typed").exists()
    assert list(site.glob(f"torch_ellip-{te.__version__}.dist-info/**/LICENSE"))

    for needed in {x.name: x for x in required_distributions("torch_ellip")}.values():
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(needed.locate_file(top))
    # -S hides everything else that is installed.
    environment = os.environ | {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": ""}
    cache = site / "torch_ellip" / "kernels" / "compiled" / "__pycache__"
    if how == "git":
        # Nowhere to keep compiled code. A file in the way stops even root, as no permission does.
        shutil.rmtree(cache, ignore_errors=True)
        cache.touch()
        environment |= {"HOME": str(cache), "XDG_CACHE_HOME": str(cache)}
    result = run(sys.executable, "-S", "-W", "error", "-c", MAIN_JOB, cwd=site, env=environment)
    assert result.stdout.startswith(str(site))
    assert how == "git" or list(cache.glob("*.nbc"))


def test_no_source_calls_an_lu_factorization():
    """Batches of large matrices corrupt its pivots, once the threads have been set."""
    calls = r"linalg\.(solve(_ex)?|inv(_ex)?|s?log?det|det|lu\w*)\(|\.(inverse|s?logdet|det)\("
    for path in (ROOT / "torch_ellip").rglob("*.py"):
        assert not re.search(calls, path.read_text(encoding="utf-8")), path
