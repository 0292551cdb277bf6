"""Tensors as the text that SGLang's endpoints take: by value, or as handles to memory that we share."""

import base64
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch


def by_value(tensors: Any) -> str:
    return base64.b64encode(pickle.dumps(tensors)).decode()


def by_reference(tensors: Any) -> str:
    """Handles to shared memory or CUDA IPC, good for one reader. The tensors must live until it is done."""
    earlier = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")  # descriptors pass only to our own children
    try:
        return base64.b64encode(ForkingPickler.dumps(tensors)).decode()
    finally:
        torch.multiprocessing.set_sharing_strategy(earlier)


@contextmanager
def shareable_memory() -> Iterator[None]:
    """Allocate outside torch's expandable segments, which another process may not be allowed to map."""
    settings = torch._C._accelerator_getAllocatorSettings()
    without = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if without == settings:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(without)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
