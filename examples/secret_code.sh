#!/usr/bin/env bash
# A task on which RL cannot start: first RL alone, then a short warm-up, then RL from there. Flags go to all three.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

OUT=${OUT:-runs/secret_code}

set_up_if_needed
python3 "$ROOT/examples/secret_code.py" "$OUT/data"
train() {
  (launch --standalone "$ROOT/train_colocate.py" --pretrain HuggingFaceTB/SmolLM2-135M-Instruct \
    --prompt_data "$OUT/data" --system_prompt 'Be brief.' --generate_max_len 6 --load_checkpoint "$@")
}

train --save_path "$OUT/rl_alone" --lora_rank 16 --actor_learning_rate 1e-4 --max_steps 10 "$@"
train --save_path "$OUT/warm_up" --mode sft --lora_rank 16 --actor_learning_rate 5e-4 --max_steps 18 "$@"
train --save_path "$OUT/rl" --pretrained_lora_path "$OUT/warm_up/final_ckpt" --actor_learning_rate 1e-4 --max_steps 10 "$@"
