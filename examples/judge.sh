#!/usr/bin/env bash
# A judge scores the replies under a rubric. Flags override those below.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

set_up_if_needed openai
# JUDGE_URL names any OpenAI-compatible server. Without it, SGLang serves a small model on the CPU (docs/reference/engines.md).
if [ -z "${JUDGE_URL:-}" ]; then
  JUDGE_URL=http://127.0.0.1:${PORT:=30000}/v1
  mkdir -p runs
  PYTHONPATH=$ROOT python3 -m sglang_cpu --model-path "${JUDGE:-HuggingFaceTB/SmolLM2-360M-Instruct}" --port "$PORT" \
    --dtype float32 --max-total-tokens 8192 --context-length 640 \
    --grammar-backend xgrammar --constrained-json-disable-any-whitespace &>runs/judge.log &
  trap 'kill $! 2>/dev/null' EXIT
  echo "Starting the judge, whose log is runs/judge.log"
  until grep -qs 'ready to roll' runs/judge.log; do
    if ! kill -0 $! 2>/dev/null; then
      tail -n 3 runs/judge.log >&2
      echo "error: the judge did not start. Install SGLang (docs/reference/engines.md), or set JUDGE_URL." >&2
      exit 1
    fi
    sleep 1
  done
fi

(launch --standalone "$ROOT/train_colocate.py" \
  --rewards judge --judge_url "$JUDGE_URL" --judge_prompt 'The best reply gives the right number and nothing else.' \
  --rollout_batch_size 2 --n_samples_per_prompt 4 --max_steps 1 --eval_steps 0 --save_trajectories \
  "$@")
