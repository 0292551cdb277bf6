#!/usr/bin/env bash
# Set up .venv, with the real SGLang for the CPU, then run ruff, mypy and pytest. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"
cd "$ROOT"

unset PYTHONDONTWRITEBYTECODE  # Python compiles what the tests import, which is a small part of what pip would
oldest() {  # the low end of the supported range, for tests/scripts/test_range.py
  cmp -s tests/oldest.txt .venv/oldest/installed.txt && return
  "$PYTHON" -m venv --without-pip .venv/oldest &&
    .venv/bin/python -m pip --python .venv/oldest/bin/python install --quiet --no-compile -r tests/oldest.txt &&
    cp tests/oldest.txt .venv/oldest/installed.txt
}
[ -x .venv/bin/pip ] || make_venv
{ [[ $* == *'not slow'* ]] || oldest; } &  # beside the other install, since pip uses one core
install --no-compile -r requirements-dev.txt
wait $!
install --no-compile --no-deps "$SGLANG" gem-llm==0.1.0  # each pins releases that the other, or the CPU, cannot use
# The Agents SDK needs a newer openai than SGLang pins, so the two lie in a folder that only its agent imports from.
install --no-compile --no-deps --upgrade --target .venv/agents-sdk openai-agents==0.30.0 'openai>=3.48,<4' 'griffelib>=2,<3'
ruff check .
ruff format --check .
mypy &  # beside the tests, since alone it would leave a core idle
pytest -n 2 --dist loadfile --no-loadscope-reorder "$@"  # the tests of one file share models and servers
wait $! || { echo "error: mypy failed; its messages are above pytest's" >&2; exit 1; }
