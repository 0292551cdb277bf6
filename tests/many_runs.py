"""Under torchrun: train each job of a JSON file in turn."""

import json
import sys
from pathlib import Path

import cli
import ranks
import train_colocate

for flags in json.loads(Path(sys.argv[1]).read_text()).values():
    train_colocate.main(cli.parse(flags))
ranks.stop()
