#!/usr/bin/env bash
# Set up .venv and train SmolLM2-135M on the built-in arithmetic task. Flags go to train_colocate.py.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

set_up
launch --standalone --nproc-per-node "${GPUS_PER_NODE:-1}" "$ROOT/train_colocate.py" --lora_rank 64 "$@"
