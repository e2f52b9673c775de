#!/bin/sh
# Install what the checks need, and run them. Arguments go to pytest.
. "$(dirname "$0")/environment.sh"
provide dev
cd "$root"
"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/mypy"
"$bin/pytest" --numprocesses auto --maxprocesses 8 --quiet "$@"
