#!/bin/sh
# Install what the demo needs, and run it. Arguments go to demo.py.
. "$(dirname "$0")/environment.sh"
provide pinned
exec "$bin/python" "$root/scripts/demo.py" "$@"
