"""Under torchrun: train each job of a JSON file in turn."""

import json
import sys
from pathlib import Path

import train_colocate
from lora_grpo import ranks
from lora_grpo.runtime import memory
from options import Options

free = memory.free
for name, flags in json.loads(Path(sys.argv[1]).read_text()).items():
    memory.free = (lambda: 0) if name == "little_memory" else free
    train_colocate.main(Options.parse(flags))
ranks.stop()
