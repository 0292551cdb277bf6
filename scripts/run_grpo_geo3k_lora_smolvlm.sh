#!/usr/bin/env bash
# SmolVLM-256M on Geometry3K, sized for a laptop. Flags given to this script override those below.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

MODEL=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
DATA=${DATA:-hiyouga/geometry3k}  # or a folder of train and test files

# A model this small does not write <think> by itself, so brevity stands in for the format reward.
launch --standalone "$ROOT/train_colocate.py" \
  --pretrain "$MODEL" --prompt_data "$DATA" --max_pixels 262144 \
  --system_prompt 'Answer with a number.' --rewards accuracy=0.9 brevity=0.1 \
  --lora_rank 64 --actor_learning_rate 5e-5 \
  --rollout_batch_size 4 --n_samples_per_prompt 8 --generate_max_len 64 --max_steps 50 \
  --eval_steps 25 --max_eval_samples 32 \
  "$@"
