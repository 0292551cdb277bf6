"""Train each job in turn on one real SGLang server a rank, with the fault that its name asks for."""

import faulthandler
import gc
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import train_colocate
from lora_grpo import ranks
from lora_grpo.engines.sglang import naming, process
from lora_grpo.errors import RunError
from options import Options
from scripts.gpu_checks.worker import SharedServer

real_free = ranks.free_gpu_cache
calls, loaded, later_turns = [], [], []  # what the current job did


class Recorded(SharedServer):
    async def ask(self, path, body=None, timeout=600):
        answer = await super().ask(path, body, timeout)
        calls.append(" ".join([path, *(body or {}).get("tags", [])]))
        if path == "/load_lora_adapter_from_tensors":
            loaded.append(len(answer["loaded_adapters"]))
        if path == "/generate" and body["sampling_params"]["n"] == 1:
            later_turns.append({"ids": body["input_ids"], "cached": answer["meta_info"]["cached_tokens"]})
        return answer


def renamed(old, new):
    def published(model, weights, real=naming.published):
        return {name.replace(old, new): weight for name, weight in real(model, weights).items()}

    return patch.object(naming, "published", published)


FAULTS = {
    "peft_names": renamed("model.layers", "base_model.model.model.layers"),
    "no_down_proj": renamed("down_proj", "down"),
    "no_tower": renamed("merger", "joiner"),
}
faulthandler.enable()
gc.freeze()
process.OwnServer = Recorded.get
ranks.free_gpu_cache = lambda: (real_free(), calls.append("free and meet"))

for name, flags in json.loads(Path(sys.argv[1]).read_text()).items():
    opts, error = Options.parse(flags), ""
    gc.collect()  # the last job's sharded model is freed here, not by a thread in the middle of this job
    for record in (calls, loaded, later_turns):
        record.clear()
    with ExitStack() as stack:
        if name in FAULTS:
            stack.enter_context(FAULTS[name])
        try:
            train_colocate.main(opts)
        except RunError as raised:
            error = str(raised)
    if ranks.rank() == 0:
        seen = {"error": error, "calls": calls, "loaded": loaded, "later_turns": later_turns}
        Path(opts.save_path, "seen.json").write_text(json.dumps(seen))
ranks.stop()
