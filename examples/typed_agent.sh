#!/usr/bin/env bash
# An agent with typed output learns to write JSON that parses. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

DATA=${DATA:-runs/people}

set_up_if_needed openai
python3 "$ROOT/examples/typed_agent.py" "$DATA"
launch --standalone "$ROOT/train_colocate.py" \
  --pretrain HuggingFaceTB/SmolLM2-135M-Instruct --prompt_data "$DATA" \
  --agent "$ROOT/examples/typed_agent.py:extract" \
  --rollout_batch_size 4 --n_samples_per_prompt 8 --generate_max_len 24 --eval_n_samples 2 \
  --lora_rank 16 --actor_learning_rate 2e-4 --max_steps 12 \
  "$@"
