#!/usr/bin/env bash
# GSM8K, rewarded for accuracy and brevity. Flags given to this script override those below.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}  # on a GPU, try Qwen/Qwen2.5-1.5B-Instruct
DATA=${DATA:-openai/gsm8k}                           # or a folder of train and test files
GPUS_PER_NODE=${GPUS_PER_NODE:-1}

launch --standalone --nproc-per-node "$GPUS_PER_NODE" "$ROOT/train_colocate.py" \
  --pretrain "$MODEL" --prompt_data "$DATA" \
  --system_prompt 'Solve the problem step by step, then give the final answer as "#### number".' \
  --rewards accuracy brevity --brevity_chars 200 \
  --lora_rank 64 --actor_learning_rate 1e-5 --lr_warmup_ratio 0.03 \
  --rollout_batch_size 8 --n_samples_per_prompt 8 --prompt_max_len 512 --generate_max_len 256 \
  --eval_steps 50 --max_eval_samples 256 --save_steps 50 \
  "$@"
