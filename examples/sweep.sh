#!/usr/bin/env bash
# Three learning rates on the built-in task, and one page that compares them. Flags go to each run.
set -euo pipefail
source "$(dirname "$0")/../scripts/_venv.sh"

RATES=${RATES:-1e-4 1e-5 1e-3}  # the page is on the first, beside the others
OUT=${OUT:-runs/sweep}

# With --load_checkpoint, a sweep that was stopped goes on where it was.
folders=()
for rate in $RATES; do
  folders+=("$OUT/lr$rate")
  (launch --standalone "$ROOT/train_colocate.py" \
    --max_steps 10 --eval_steps 5 --save_trajectories --load_checkpoint \
    "$@" --actor_learning_rate "$rate" --save_path "$OUT/lr$rate")
done

set_up_if_needed plotly
python3 "$ROOT/train_colocate.py" --mode report --save_path "${folders[0]}" --compare "${folders[@]}"
