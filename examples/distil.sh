#!/usr/bin/env bash
# SmolLM2-135M learns from SmolLM2-360M's opinion of its own replies, with no reward. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

TEACHER=${TEACHER:-HuggingFaceTB/SmolLM2-360M-Instruct}  # or an adapter, such as a run's final_ckpt

launch --standalone "$ROOT/train_colocate.py" \
  --pretrain HuggingFaceTB/SmolLM2-135M-Instruct --teacher "$TEACHER" \
  --rollout_batch_size 32 --n_samples_per_prompt 1 --generate_max_len 16 \
  --lora_rank 16 --actor_learning_rate 3e-4 --max_steps 16 \
  "$@"
