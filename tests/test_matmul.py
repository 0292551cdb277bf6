import pytest
import torch
import torch.nn.functional as F

from _lora_grpo.layers import matmul


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3, 16, 300])
def test_every_layout_gives_the_plain_product(rows, dtype):
    generator = torch.Generator().manual_seed(rows)
    x, weight, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in ((rows, 37), (50, 37), (50,)))
    for layout in (weight, matmul.packed(weight), weight.T.contiguous().T):
        for added in (None, bias):
            torch.testing.assert_close(matmul.linear(x, layout, added), F.linear(x, weight, added))
