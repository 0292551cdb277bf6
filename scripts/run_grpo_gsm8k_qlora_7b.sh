#!/usr/bin/env bash
# GSM8K with a 7B model in 4 bits, on one card of 16 GB such as a T4. The run chooses its dtype and the savings that
# it needs. Flags given to this script override those below.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

MODEL=${MODEL:-Qwen/Qwen2.5-7B-Instruct}  # without a GPU, try HuggingFaceTB/SmolLM2-135M-Instruct
DATA=${DATA:-openai/gsm8k}                # or a folder of train and test files

launch --standalone --nproc-per-node 1 "$ROOT/train_colocate.py" \
  --pretrain "$MODEL" --load_in_4bit --prompt_data "$DATA" \
  --system_prompt 'Solve the problem step by step, then give the final answer as "#### number".' \
  --lora_rank 32 --actor_learning_rate 1e-5 --lr_warmup_ratio 0.03 \
  --rollout_batch_size 4 --n_samples_per_prompt 8 --prompt_max_len 512 --generate_max_len 1024 \
  --eval_steps 50 --max_eval_samples 128 --save_steps 10 \
  "$@"
