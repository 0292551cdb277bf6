#!/usr/bin/env bash
# Qwen2.5-VL-7B on Geometry3K with LightRFT's published settings. Flags given to this script override those below.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

MODEL=${MODEL:-Qwen/Qwen2.5-VL-7B-Instruct}
DATA=${DATA:-hiyouga/geometry3k}  # or a folder of train and test files
SYNC_METHOD=${SYNC_METHOD:-adapter}
GPUS_PER_NODE=${GPUS_PER_NODE:-8}
ENGINE_TP=${ENGINE_TP:-$((GPUS_PER_NODE % 2 ? 1 : 2))}
NNODES=${NNODES:-1}
NODE_RANK=${NODE_RANK:-0}
MASTER_ADDR=${MASTER_ADDR:-127.0.0.1}
MASTER_PORT=${MASTER_PORT:-29500}

launch --nnodes "$NNODES" --node-rank "$NODE_RANK" --nproc-per-node "$GPUS_PER_NODE" \
  --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$ROOT/train_colocate.py" \
  --pretrain "$MODEL" --prompt_data "$DATA" \
  --system_prompt 'Reason step by step inside <think> </think> tags, then give the final answer in \boxed{}.' \
  --rewards accuracy=0.9 format=0.1 \
  --lora_rank 128 --lora_alpha 256 --target_modules all-linear \
  --rollout_batch_size 128 --n_samples_per_prompt 8 --train_batch_size 128 --num_episodes 20 \
  --actor_learning_rate 1e-6 --lr_warmup_ratio 0.03 --l2 0.01 \
  --use_kl_loss --kl_estimator k3 --init_kl_coef 0.01 \
  --prompt_max_len 1024 --generate_max_len 2048 \
  --gradient_checkpointing --micro_train_tokens 18432 --adam_offload \
  --engine_type sglang --engine_tp_size "$ENGINE_TP" --engine_mem_util 0.6 --enable_engine_sleep \
  --sync_method "$SYNC_METHOD" \
  --eval_steps 20 --save_steps 20 --max_ckpt_num 2 \
  "$@"
