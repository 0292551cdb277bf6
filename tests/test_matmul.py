import pytest
import torch
import torch.nn.functional as F

from _lora_grpo.layers import matmul


def operands(rows, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rows)
    return (torch.randn(shape, generator=generator).to(dtype) for shape in ((rows, 37), (50, 37), (50,)))


@pytest.mark.parametrize("rows", [1, 3, 16, 300])
def test_every_layout_gives_the_plain_product(rows):
    x, weight, bias = operands(rows)
    assert matmul.packed(weight).is_mkldnn == matmul._ONEDNN
    for layout in (weight, matmul.packed(weight), weight.T.contiguous().T):
        for added in (None, bias):
            torch.testing.assert_close(matmul.linear(x, layout, added), F.linear(x, weight, added))


def test_bf16_keeps_out_of_onednns_operators_which_many_cpus_lack_for_it():
    x, weight, bias = operands(16, torch.bfloat16)
    with torch.profiler.profile() as profile:
        found = matmul.linear(x, matmul.packed(weight), bias)
    assert not [event.name for event in profile.events() if event.name.startswith("mkldnn::")]
    torch.testing.assert_close(found, (x.double() @ weight.double().T + bias.double()).bfloat16())
