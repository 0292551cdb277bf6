# Sourced by the other scripts. It puts .venv on the PATH, if there is one, and defines `install` and `launch`.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
SGLANG=sglang==1.0.1
export PATH="$ROOT/.venv/bin:$PATH"

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q '^GPU'; }

# pip install into .venv, which is made if need be. It does nothing the second time.
install() {
  local stamp
  stamp="$ROOT/.venv/.installed-$(cat "$ROOT"/requirements*.txt "$ROOT/sglang_cpu/requirements.txt" - <<<"$*" | cksum | tr ' ' -)"
  [ -e "$stamp" ] && return
  if [ ! -x "$ROOT/.venv/bin/pip" ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON")' || exit
    "${PYTHON:-python3}" -m venv "$ROOT/.venv" || exit
  fi
  echo "pip install $* (the first time takes a few minutes)"
  (cd "$ROOT" && .venv/bin/pip install --quiet "$@") && touch "$stamp"
}

# `exec torchrun "$@"`, but a failed run's own message comes last, with no traceback of torchrun's below it.
launch() { exec python3 -P "$ROOT/_lora_grpo/launch.py" "$@"; }
