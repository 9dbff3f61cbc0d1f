from functools import partialmethod

import pytest
import torch
from torch import nn

from toolkit.upstream.compiler import allow_tf32, compile_block, survive_failures


class Stretch(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, values):
        return values * len(self.name)


def test_every_block_is_compiled_although_each_differs_in_a_constant(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(nn.Module, "compile", partialmethod(nn.Module.compile, backend=backend))
    blocks = nn.Sequential(*(Stretch("x" * length) for length in range(2, 14)))
    for block in blocks:
        compile_block(block, len(blocks))
    blocks(torch.ones(2))
    assert len(graphs) == 12


@pytest.fixture
def tf32_restored():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@pytest.mark.parametrize(("allowed", "precision"), [(True, "high"), (False, "highest")])
def test_tf32_can_be_read_back_in_each_way_that_the_compiler_asks(tf32_restored, allowed, precision):
    allow_tf32(allowed)
    assert torch.backends.cuda.matmul.allow_tf32 is torch.backends.cudnn.allow_tf32 is allowed
    assert (torch.backends.cuda.matmul.fp32_precision == "tf32") is allowed
    assert torch.get_float32_matmul_precision() == precision


def test_what_fails_to_compile_in_either_direction_runs_as_it_is_and_is_reported_once():
    from torch._dynamo.backends.common import aot_autograd

    def fail(graph, inputs):
        raise RuntimeError("no such kernel")

    backward = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=fail)
    forward = aot_autograd(fw_compiler=fail)
    errors, values = [], torch.ones(2, requires_grad=True)
    survive_failures(errors.append)
    try:
        torch.compile(lambda x: x * x, backend=backward)(values).sum().backward()
        assert "no such kernel" in str(errors[0])
        torch.compile(lambda x: x * 3, backend=forward)(values).sum().backward()
    finally:
        survive_failures(None)
    assert (values.grad.tolist(), len(errors)) == ([5, 5], 1)
    with pytest.raises(RuntimeError, match="no such kernel"):
        torch.compile(lambda x: x + 1, backend=forward)(values)
