#!/usr/bin/env bash
# The task of calculator.sh, played by an ordinary tool loop around the `openai` client. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

DATA=${DATA:-runs/calculator_data}

set_up_if_needed openai
python3 "$ROOT/examples/calculator.py" "$DATA"
# The model's own chat template has no place for tools. The only reward is the accuracy of what the agent returns.
launch --standalone "$ROOT/train_colocate.py" \
  --pretrain HuggingFaceTB/SmolLM2-135M-Instruct --prompt_data "$DATA" \
  --agent "$ROOT/examples/agent.py:solve" --chat_template "$ROOT/examples/tools.jinja" \
  --rollout_batch_size 4 --n_samples_per_prompt 8 --generate_max_len 80 --temperature 0.9 \
  --lora_rank 16 --actor_learning_rate 1e-4 --max_steps 4 \
  "$@"
