import functools
import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the oracles are exact on a CPU; scripts/check_gpu.py is for GPUs

import hypothesis
import pytest
import tiny
import torch

pytest.register_assert_rewrite("support")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model("qwen2") is the folder of a tiny random model."""
    return functools.cache(lambda family: tiny.build(family, tmp_path_factory.mktemp("models") / family))


@pytest.fixture(scope="session")
def llama(model):
    return model("llama")
