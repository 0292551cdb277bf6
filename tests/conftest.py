import functools
import os
import runpy
import sys

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the oracles are exact on a CPU; scripts/check_gpu.py is for GPUs
os.environ["OMP_NUM_THREADS"] = "1"  # in the tests' child processes too: each worker has one core
os.environ["PYTHONPATH"] = os.path.join(os.path.dirname(__file__), "site")
runpy.run_path(os.path.join(os.environ["PYTHONPATH"], "sitecustomize.py"))
sys.modules["fla"] = None  # transformers would hand flash-linear-attention the oracles' CPU tensors

import hypothesis
import pytest
import torch
from gpu_checks import tiny

pytest.register_assert_rewrite("support")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)

# They go first, so that the short files even out the workers at the end.
SLOW_FILES = ("sglang", "servers", "sglang_families", "stopping", "check_gpu", "two_ranks", "deleting", "episodes")


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model("qwen2") is the folder of a tiny random model."""
    return functools.cache(lambda family: tiny.build(family, tmp_path_factory.mktemp("models") / family))


@pytest.fixture(scope="session")
def llama(model):
    return model("llama")
