#!/usr/bin/env bash
# SmolVLM-256M learns, from rewards alone, which letter goes with which colour. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

DATA=${DATA:-runs/colour_code}

python "$ROOT/examples/colour_code.py" "$DATA"
exec torchrun --standalone "$ROOT/train_colocate.py" \
  --pretrain HuggingFaceTB/SmolVLM-256M-Instruct --prompt_data "$DATA" --max_pixels 65536 \
  --generate_max_len 6 --rollout_batch_size 12 --actor_learning_rate 1e-4 --max_steps 30 --eval_steps 10 \
  "$@"
