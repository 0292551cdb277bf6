#!/usr/bin/env bash
# Qwen3.5 on GSM8K, without thinking. Flags given to this script override those below.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

MODEL=${MODEL:-Qwen/Qwen3.5-4B}  # or one with experts, such as Qwen/Qwen3.5-35B-A3B; it reads images too
DATA=${DATA:-openai/gsm8k}       # or a folder of train and test files
GPUS_PER_NODE=${GPUS_PER_NODE:-1}

launch --standalone --nproc-per-node "$GPUS_PER_NODE" "$ROOT/train_colocate.py" \
  --pretrain "$MODEL" --prompt_data "$DATA" --chat_template_kwargs '{"enable_thinking": false}' \
  --system_prompt 'Solve the problem step by step, then give the final answer in \boxed{}.' \
  --lora_rank 32 --actor_learning_rate 1e-5 --lr_warmup_ratio 0.03 \
  --rollout_batch_size 32 --n_samples_per_prompt 8 --prompt_max_len 512 --generate_max_len 1024 \
  --gradient_checkpointing --enable_engine_sleep \
  --eval_steps 20 --max_eval_samples 256 --save_steps 20 \
  "$@"
