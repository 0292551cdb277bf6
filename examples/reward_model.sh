#!/usr/bin/env bash
# A reward model alone teaches SmolLM2-135M to answer with a bare number. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

REWARD_MODEL=${REWARD_MODEL:-runs/reward_model}

set_up_if_needed
[ -d "$REWARD_MODEL" ] || python3 "$ROOT/examples/reward_model.py" "$REWARD_MODEL"
launch --standalone "$ROOT/train_colocate.py" \
  --reward_pretrain "$REWARD_MODEL" --rollout_batch_size 4 --max_steps 5 --max_eval_samples 16 \
  "$@"
