#!/usr/bin/env bash
# Check this machine before a long run: check_gpu.py, with .venv's Python. --help lists its flags.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

set_up_if_needed
exec python3 "$ROOT/scripts/check_gpu.py" "$@"
