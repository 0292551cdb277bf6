#!/usr/bin/env bash
# SmolVLM-256M learns, from rewards alone, which letter goes with which colour. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

DATA=${DATA:-runs/colour_code}

set_up_if_needed
python3 "$ROOT/examples/colour_code.py" "$DATA"
# The file's order balances the colours in every step, which keeps the model from settling on one letter.
launch --standalone "$ROOT/train_colocate.py" \
  --pretrain HuggingFaceTB/SmolVLM-256M-Instruct --prompt_data "$DATA" --max_pixels 65536 \
  --no_shuffle --rollout_batch_size 6 --n_samples_per_prompt 16 --generate_max_len 6 \
  --actor_learning_rate 3e-5 --max_steps 12 \
  "$@"
