"""Write docs/api.md from the docstrings."""

import enum
import importlib
import inspect
import re
import textwrap
from pathlib import Path

from torch_ellip.estimators import results

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
MODULES = ("", "structures", "detection", "manifolds", "optim", "linalg", "nn", "models")
MODULES += ("diagnostics", "plot", "sklearn")
INTRODUCTION = """# API reference

`python scripts/api_reference.py` writes this page from the docstrings. A class also has the methods
of its torch, geoopt or scikit-learn base. Modules that are not listed here are internal.
Where a name implements a paper, `help()` gives the reference.
The examples assume `import numpy as np`, `import torch` and `import torch_ellip as te`.
"""


def example(found):
    return f"```pycon\n{textwrap.dedent(found[1]).strip()}\n```\n"


def markdown(docstring):
    text = inspect.cleandoc(docstring).replace("``", "`")
    text = re.sub(r"^Example:\n((?:    .*\n?)+)", example, text, flags=re.M)
    text = re.sub(r"\n*^Reference:(\n    .*)+", "", text, flags=re.M)
    text = re.sub(r"^(Args|Attributes|Raises):$", r"\1:\n", text, flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {8}", "  ", text, flags=re.M)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(bare))


def methods(kind):
    """The public methods that this package documents."""
    for name, member in inspect.getmembers_static(kind):
        function = member.fget if isinstance(member, property) else member
        ours = inspect.isfunction(function) and function.__module__.startswith("torch_ellip")
        if ours and function.__doc__ and not name.startswith("_") and is_for_users(kind, function):
            call = name if function is not member else name + signature(function)
            yield f"- `{call}`: {' '.join(markdown(function.__doc__).split())}"


def is_for_users(kind, function):
    if function.__module__.startswith("torch_ellip.families"):
        return kind.__name__ == "DensityGenerator" and function.__name__ in ("log_h", "weight")
    return True


def entry(name, value):
    is_class = inspect.isclass(value)
    returned = is_class and issubclass(value, results.Report | Exception | enum.Enum | tuple)
    parts = [f"### {name}"]
    if not returned:
        parts.append(f"`{name}{signature(value)}`")
    parts.append(markdown(value.__doc__))
    if is_class and issubclass(value, enum.Enum):
        parts.append(", ".join(f"`{member.name}` = {member.value}" for member in value))
    elif is_class and (listed := list(methods(value))):
        parts += ["Methods:", "\n".join(listed)]
    return "\n\n".join(parts) + "\n"


def public():
    """Each module, with its own public functions and classes by name."""
    for name in MODULES:
        module = importlib.import_module(f"torch_ellip.{name}".rstrip("."))
        members = {key: getattr(module, key) for key in module.__all__}
        yield (
            module,
            {k: x for k, x in members.items() if "torch_ellip" in getattr(x, "__module__", "")},
        )


def page():
    parts = [INTRODUCTION]
    for module, members in public():
        parts.append(f"## {module.__name__}\n\n{markdown(module.__doc__)}\n")
        if module.__name__ == "torch_ellip":
            members |= {"Report": results.Report, "Fit": results.Fit}
        ordered = sorted(members, key=lambda key: (not key.startswith("fit_"), key))
        parts += [entry(key, members[key]) for key in ordered]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
