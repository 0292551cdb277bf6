#!/usr/bin/env bash
# Set up .venv, with the real SGLang for the CPU, then run ruff, mypy and pytest. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"
cd "$ROOT"

install -r requirements-dev.txt
install --no-deps "$SGLANG"
ruff check .
ruff format --check .
mypy
pytest -n 2 --dist loadfile --no-loadscope-reorder "$@"  # the tests of one file share models and servers
