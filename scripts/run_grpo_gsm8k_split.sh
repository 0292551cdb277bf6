#!/usr/bin/env bash
# GSM8K with sampling on other GPUs or hosts, one step ahead of training. On each of those, first run:
#
#   export SGLANG_ADMIN_API_KEY=...   # the same secret there and here
#   python -m sglang.launch_server --model-path "$MODEL" --host 0.0.0.0 --port 30000 \
#     --enable-lora --max-lora-rank 64 --lora-target-modules all
#
# Then: ENGINE_URLS="http://host1:30000 http://host2:30000" scripts/run_grpo_gsm8k_split.sh [flags]
# The traffic is plain HTTP, so keep it on a network that you trust.
set -euo pipefail

read -ra URLS <<<"${ENGINE_URLS:?set it to the addresses of your SGLang servers}"

exec "$(dirname "$0")/run_grpo_gsm8k_lora.sh" --engine_url "${URLS[@]}" --max_staleness 1 "$@"
