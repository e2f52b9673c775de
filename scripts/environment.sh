# Sourced by the other shell scripts: makes .venv if needed, and defines `provide`.
set -eu
root="$(cd "$(dirname "$0")/.." && pwd)"
bin="$root/.venv/bin"
# pip would take a minute to compile every module. Python compiles and keeps only those in use.
unset PYTHONDONTWRITEBYTECODE

# provide EXTRA: install the package with that extra, unless setup.cfg is as it was last time.
provide() {
    [ -x "$bin/python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    if ! cmp -s "$root/setup.cfg" "$root/.venv/installed-$1"; then
        "$bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
            --editable "$root[$1]"
        cp "$root/setup.cfg" "$root/.venv/installed-$1"
    fi
}
