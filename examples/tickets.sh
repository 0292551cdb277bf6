#!/usr/bin/env bash
# docs/tutorial.md: from a CSV of support tickets to an exported model. Flags go to the warm-up and to RL.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

set_up_if_needed plotly

python3 "$ROOT/train_colocate.py" --mode sft --pretrain HuggingFaceTB/SmolLM2-135M-Instruct \
  --prompt_data "$ROOT/examples/tickets/worked.csv" --input_key ticket \
  --system_prompt 'Route the ticket to billing, shipping, account or technical. Add its order number.' \
  --lora_rank 16 --actor_learning_rate 5e-4 --num_episodes 3 --save_path runs/tickets_warm_up --load_checkpoint "$@"

python3 "$ROOT/train_colocate.py" --pretrained_lora_path runs/tickets_warm_up/final_ckpt \
  --prompt_data "$ROOT/examples/tickets/tickets.csv" --input_key ticket --eval_holdout 48 \
  --rewards "$ROOT/examples/tickets/reward.py:routed" --generate_max_len 8 \
  --actor_learning_rate 1e-4 --max_steps 32 --eval_steps 8 --save_path runs/tickets --load_checkpoint "$@"

python3 "$ROOT/train_colocate.py" --mode report --save_path runs/tickets

echo 'Order 512 never turned up' | python3 "$ROOT/train_colocate.py" --mode chat --save_path runs/tickets

python3 "$ROOT/train_colocate.py" --mode export --save_path runs/tickets
