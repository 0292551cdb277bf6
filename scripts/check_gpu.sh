#!/usr/bin/env bash
# Confirm the CUDA paths on this machine, once: NCCL, bf16, each sync method into SGLang, sleep and sampling ahead.
# Every run proves its own sync at start-up and at each step, so it ends with an error if a path is wrong.
set -euo pipefail
source "$(dirname "$0")/_venv.sh"

MODEL=${MODEL:-Qwen/Qwen2.5-0.5B-Instruct}  # its head counts divide by 2; a Qwen-VL model needs --prompt_data with images
GPUS_PER_NODE=${GPUS_PER_NODE:-$(python -c 'import torch; print(min(2, torch.cuda.device_count()))')}
[ "$GPUS_PER_NODE" -gt 0 ] || { echo "error: torch sees no GPU" >&2; exit 1; }
OUT=$(mktemp -d)
sglang="--engine_type sglang --engine_tp_size $GPUS_PER_NODE"
failed=0

while read -r name flags; do
  # shellcheck disable=SC2086
  if torchrun --standalone --nproc-per-node "$GPUS_PER_NODE" "$ROOT/train_colocate.py" --pretrain "$MODEL" \
    --max_steps 4 --max_eval_samples 16 --use_kl_loss --gradient_checkpointing --flash_attn --adam_offload \
    --save_path "$OUT/$name" $flags "$@" >"$OUT/$name.log" 2>&1 </dev/null; then
    echo "ok      $name: $(grep '^step [0-9]*/' "$OUT/$name.log" | tail -n 1)"
  else
    echo "FAILED  $name: see $OUT/$name.log"
    failed=1
  fi
done <<RUNS
builtin           --engine_type builtin
resume            --engine_type builtin --save_path $OUT/builtin --load_checkpoint --max_steps 5
merged            $sglang
merged_sleep      $sglang --enable_engine_sleep
adapter_sleep     $sglang --enable_engine_sleep --sync_method adapter
checkpoint_sleep  $sglang --enable_engine_sleep --sync_method checkpoint
ahead             $sglang --max_staleness 1
RUNS
exit $failed
