#!/usr/bin/env bash
# A fresh adapter learns from a teacher's opinion of its own replies, with no reward. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

# TEACHER names an adapter or a model, such as HuggingFaceTB/SmolLM2-360M-Instruct. Without it, GRPO first trains one.
if [ -z "${TEACHER:-}" ]; then
  TEACHER=runs/distil_teacher/final_ckpt
  [ -d "$TEACHER" ] || (launch --standalone "$ROOT/train_colocate.py" \
    --max_steps 6 --eval_steps 0 --save_path runs/distil_teacher --load_checkpoint)
fi

launch --standalone "$ROOT/train_colocate.py" \
  --pretrain HuggingFaceTB/SmolLM2-135M-Instruct --teacher "$TEACHER" \
  --rollout_batch_size 32 --n_samples_per_prompt 1 --generate_max_len 16 \
  --lora_rank 16 --actor_learning_rate 3e-4 --max_steps 8 \
  "$@"
