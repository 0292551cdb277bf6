#!/usr/bin/env bash
# Set up .venv and train SmolLM2-135M on the built-in arithmetic task. Flags go to train_colocate.py.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

if has_gpu && ! install -r requirements.txt "$SGLANG"; then
  echo "SGLang could not be installed, so the built-in engine will sample."
fi
install -r requirements.txt
launch --standalone --nproc-per-node "${GPUS_PER_NODE:-1}" "$ROOT/train_colocate.py" --lora_rank 64 "$@"
