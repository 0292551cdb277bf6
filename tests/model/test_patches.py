"""Each class that `patches.REPLACED` names, against transformers' own forward."""

import importlib
import inspect
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from lora_grpo.model import patches

pytestmark = pytest.mark.slow  # it imports some fifty of transformers' models

WIDTH = 16
CONFIG = SimpleNamespace(
    hidden_size=WIDTH,
    intermediate_size=24,
    hidden_act="silu",
    hidden_activation="gelu_pytorch_tanh",
    mlp_bias=True,
    num_hidden_layers=2,
    num_kv_shared_layers=0,
    use_double_wide_mlp=False,
)
ARGUMENTS = {"config": CONFIG, "hidden_size": WIDTH, "dim": WIDTH, "intermediate_size": 24, "eps": 0.1, "layer_idx": 0}


@pytest.fixture(scope="module")
def homes():
    """The modules that define a class of each name. A name is replaced wherever it comes from."""
    found = defaultdict(list)
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for name in re.findall(r"\nclass (\w+)\(", file.read_text()):
            found[name].append(f"transformers.models.{file.parent.name}.{file.stem}")
    return found


@pytest.mark.parametrize(
    ("name", "ours"), [(name, ours) for ours, names in patches.REPLACED.items() for name in names.split()]
)
def test_a_replaced_forward_has_the_value_and_the_gradient_of_the_original(homes, name, ours):
    assert homes[name]
    for home in homes[name]:
        kind = getattr(importlib.import_module(home), name)
        wanted = inspect.signature(kind.__init__).parameters
        module = kind(**{key: value for key, value in ARGUMENTS.items() if key in wanted})
        torch.manual_seed(0)
        for weight in module.parameters():
            weight.data.normal_()
        x, direction = torch.randn(2, 5, WIDTH, requires_grad=True), torch.randn(2, 5, WIDTH)
        found, own = (
            (y, *torch.autograd.grad(y, [x, *module.parameters()], direction)) for y in (ours(module, x), module(x))
        )
        torch.testing.assert_close(found, own)
