#!/bin/sh
# Install what the checks need, and run them. Arguments go to pytest.
. "$(dirname "$0")/environment.sh"
provide dev
cd "$root"
"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/mypy"
# Each worker has a core, so a test's idle threads must not spin on another's.
OMP_WAIT_POLICY=passive "$bin/pytest" --numprocesses auto --maxprocesses 8 --quiet "$@"
