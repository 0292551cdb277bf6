#!/usr/bin/env bash
# SmolLM2-135M learns a three-turn game, which makes its own prompts and rewards. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

launch --standalone "$ROOT/train_colocate.py" \
  --pretrain HuggingFaceTB/SmolLM2-135M-Instruct --environment "$ROOT/examples/doors.py:Doors" \
  --system_prompt "Name the door that your key opens." --max_turns 3 --stop . --temperature 0.7 \
  --rollout_batch_size 4 --n_samples_per_prompt 6 --generate_max_len 96 --max_eval_samples 24 \
  --lora_rank 16 --actor_learning_rate 2e-4 --max_steps 4 \
  "$@"
