import pytest
import torch
from torch import nn

from toolkit.models.low_precision import quantize_block


def quantized_layer(dtype):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(256, 256)).requires_grad_(False)
    quantize_block(block, "nf4", dtype)
    return block[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_packed_weights_survive_a_copy_through_fp32(dtype):
    packed = quantized_layer(dtype).weight.data
    assert packed.isnan().any()
    assert torch.equal(packed.float().to(packed.dtype).view(torch.uint8), packed.view(torch.uint8))


def test_an_evaluation_changes_neither_the_packed_weights_nor_the_gradient():
    """It can fail only on a CPU with AVX512-BF16."""
    layer, inputs = quantized_layer(torch.float32), torch.randn(4, 256, requires_grad=True)

    def observe():
        return layer.weight.data.view(torch.uint8).clone(), torch.autograd.grad(layer.train()(inputs).sum(), inputs)

    before = observe()
    layer.eval()(inputs.detach())
    torch.testing.assert_close(observe(), before, atol=0, rtol=0)
