#!/bin/sh
# Run the tests and the benchmark on a GPU, and write the table to the file named, or to
# benchmark-cuda.md. It uses the current Python, whose torch must have CUDA.
set -eu
root="$(cd "$(dirname "$0")/.." && pwd)"
python="${PYTHON:-python3}"
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU.")'
"$python" -m pytest --quiet --exhaustive -k cuda "$root/tests"
"$python" "$root/scripts/benchmark.py" --device cuda --output "${1:-benchmark-cuda.md}"
