"""Train, and die by SIGKILL at one call of one function: killed_run.py MODULE.FUNCTION CALL FLAGS..."""

import importlib
import itertools
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import torch

import cli
import train_colocate

torch.set_num_threads(1)
module, name = sys.argv[1].split(".")
function, calls = getattr(importlib.import_module(module), name), itertools.count(1)


def dies(*args):
    if next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*args)


setattr(sys.modules[module], name, dies)
train_colocate.main(cli.parse(sys.argv[3:]))
