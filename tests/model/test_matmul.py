import pytest
import torch
import torch.nn.functional as F

from lora_grpo.model import matmul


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
            torch.testing.assert_close(matmul.few_rows(x, layout, added), F.linear(x, weight, added))


USES = {  # each hands the backward pass a gradient with other strides
    "dense": lambda y: y.square().sum(),
    "expanded": lambda y: y.sum(),
    "rows alike": lambda y: y.sum(0).square().sum(),
    "a slice": lambda y: torch.cat([y, y.detach()], 1).square().sum(),
    "transposed": lambda y: y.T.contiguous().square().sum(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("base_is_trained", [False, True])
@pytest.mark.parametrize(("rows", "rank"), [(1, 1), (1, 4), (9, 1), (70, 4), (70, 64)])
def test_a_lora_layers_gradients_are_torchs_own(rows, rank, base_is_trained, use):
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=generator) / 4 for shape in ((rows, 74), (rank, 37), (50, rank), (50,))]
    base = torch.randn(50, 37, generator=generator).requires_grad_(base_is_trained)
    wide, a, b, bias = (x.requires_grad_() for x in given)
    x, leaves = wide[:, ::2], given + [base] * base_is_trained
    found = matmul.add_frozen(matmul.trained(matmul.trained(x, a), b, bias), x, base)
    wanted = F.linear(F.linear(x, a), b, bias) + F.linear(x, base)
    torch.testing.assert_close(found, wanted)
    for ours, theirs in zip(*(torch.autograd.grad(USES[use](y), leaves) for y in (found, wanted)), strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_bf16_keeps_out_of_onednns_operators_which_many_cpus_lack_for_it():
    x, weight, bias = operands(16, torch.bfloat16)
    with torch.profiler.profile() as profile:
        found = matmul.linear(x, matmul.packed(weight), bias)
    assert not [event.name for event in profile.events() if event.name.startswith("mkldnn::")]
    torch.testing.assert_close(found, (x.double() @ weight.double().T + bias.double()).bfloat16())
