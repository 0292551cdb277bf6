"""Under torchrun: train each job of a JSON file in turn."""

import json
import sys
from pathlib import Path

import cli
import ranks
import train_colocate
from _lora_grpo.run import memory

free = memory.free
for name, flags in json.loads(Path(sys.argv[1]).read_text()).items():
    memory.free = (lambda: 0) if name == "little_memory" else free
    train_colocate.main(cli.parse(flags))
ranks.stop()
