# Sourced by the other scripts. It puts .venv on the PATH, and defines how to set that up and how to launch a run.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
SGLANG=sglang==1.0.1
FLA='flash-linear-attention>=0.6'
PYTHON=${PYTHON:-$(command -v python3 || echo python3)}  # makes .venv
export PATH="$ROOT/.venv/bin:$PATH"

# `exec torchrun "$@"`, but a failed run's own message comes last, with no traceback of torchrun's below it.
launch() {
  set_up_if_needed -- "$@"
  exec python3 -P "$ROOT/lora_grpo/cli/launch.py" "$@"
}

# An environment that can do the run is taken as it is, be it .venv or the user's own. The arguments are can_run.py's.
set_up_if_needed() {
  if [ -e "$ROOT/.venv/.unfinished" ] || ! python3 "$ROOT/scripts/can_run.py" "$@"; then
    set_up
  fi
}

set_up() {
  if has_bf16_gpu && can_compile; then
    install -r requirements.txt "$SGLANG" || echo "SGLang could not be installed, so the built-in engine will sample."
    install -r requirements.txt "$FLA" || echo "flash-linear-attention could not be installed, so Qwen3.5 will be slow."
  fi
  install -r requirements.txt || exit
}

# Compute capability 8 or more. On an older card a run uses neither SGLang nor flash-linear-attention.
has_bf16_gpu() {
  grep -qE '^([89]|[1-9][0-9])\.' <<<"$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null)"
}

can_compile() {
  local has_headers='import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))'
  command -v "${CXX:-c++}" >/dev/null && "$PYTHON" -c "$has_headers" && return
  echo "SGLang and flash-linear-attention are left out: they need a C++ compiler and Python's headers."
  echo "Install those (on Debian, g++ and python3-dev) and run scripts/quickstart.sh to add them."
  return 1
}

# pip install into .venv, which is made if need be. It does nothing the second time.
install() {
  local stamp
  stamp="$ROOT/.venv/.installed-$(cat "$ROOT"/requirements*.txt "$ROOT/sglang_cpu/requirements.txt" - <<<"$*" | cksum | tr ' ' -)"
  [ -e "$stamp" ] && return
  [ -x "$ROOT/.venv/bin/pip" ] || make_venv || exit
  echo "pip install $* (the first time takes a few minutes)"
  (cd "$ROOT" && .venv/bin/pip install --quiet "$@") && touch "$stamp" && rm -f "$ROOT/.venv/.unfinished"
}

make_venv() {
  local python="$ROOT/.venv/bin/python" get_pip=${GET_PIP_URL:-https://bootstrap.pypa.io/get-pip.py}
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON")' || return
  "$PYTHON" -m venv --without-pip "$ROOT/.venv" || return
  touch "$ROOT/.venv/.unfinished"  # an install that is cut short may leave torch without the rest
  hash -r                          # bash remembers where it last found python3

  # Colab's Python has pip but no ensurepip, and Debian's plain one has neither.
  "$python" -m ensurepip --default-pip &>/dev/null && return
  "$PYTHON" -m pip --python "$python" install --quiet pip 2>/dev/null && return
  echo "$PYTHON has no pip to give to .venv, so it comes from $get_pip"
  "$python" -c 'import sys, urllib.request as web; web.urlretrieve(*sys.argv[1:])' "$get_pip" "$ROOT/.venv/get-pip.py" &&
    "$python" "$ROOT/.venv/get-pip.py" --quiet && return
  echo "error: .venv has no pip. Install Python's venv package (on Debian, python3-venv), or set PYTHON." >&2
  return 1
}
