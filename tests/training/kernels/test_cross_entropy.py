import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from toolkit.training.kernels import cross_entropy as kernel

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def several_chunks_and_blocks(monkeypatch):
    monkeypatch.setattr(kernel, "_CHUNK_BYTES", {"cpu": 4000, "cuda": 4000})
    for name in ("_FROZEN_CPU_CHUNK_BYTES", "_CPU_BLOCK_VALUES", "_GPU_BLOCK_VALUES"):
        monkeypatch.setattr(kernel, name, 1000)


def case(device="cpu", vocabulary=101, spread=1.0):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    tensors = torch.randn(37, 16) * spread, torch.randn(vocabulary, 16) / 4, torch.randn(vocabulary)
    targets = torch.randint(vocabulary, (37,))
    targets[::5] = -100
    return [tensor.to(device).requires_grad_() for tensor in tensors], targets.to(device)


def assert_matches(tensors, targets, *, dtype=torch.float32, cap=None, tolerance=1e-5, **options):
    logits = linear(*(None if each is None else each.double() for each in tensors))
    expected = cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, targets, reduction="sum")
    loss = kernel.linear_cross_entropy(*tensors, targets, dtype=dtype, cap=cap, **options)
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance, abs=1e-5)
    trained = [each for each in tensors if each is not None and each.requires_grad]
    gradients = (torch.autograd.grad(0.3 * each, trained) for each in (loss, expected))
    for found, wanted in zip(*gradients, strict=True):
        assert torch.dist(found, wanted) <= tolerance * wanted.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("vocabulary", [101, 128])
def test_loss_and_gradients_are_those_of_the_whole_logits(device, dtype, tolerance, cap, vocabulary):
    (hidden, weight, bias), targets = case(device, vocabulary)
    assert_matches([hidden, weight, bias], targets, dtype=dtype, cap=cap, tolerance=tolerance)
    assert_matches([hidden, weight.detach(), None], targets, dtype=dtype, cap=cap, tolerance=tolerance)


def test_predictions_that_are_wrong_beyond_the_range_of_exp_keep_their_loss():
    assert_matches(*case(spread=100))


def test_a_nearly_certain_prediction_keeps_its_gradient_in_bf16():
    weight, targets = torch.eye(8, requires_grad=True), torch.arange(8)
    hidden = (10 * torch.eye(8)).requires_grad_()
    assert_matches([hidden, weight, None], targets, dtype=torch.bfloat16, tolerance=2e-2)


def test_without_labels_every_gradient_is_there_and_zero():
    tensors, targets = case()
    loss = kernel.linear_cross_entropy(*tensors, torch.full_like(targets, -100), dtype=torch.float32)
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, tensors))


@pytest.mark.parametrize(("is_training", "trains_head", "products"), [(1, 1, 3), (1, 0, 2), (0, 1, 1)])
def test_no_product_is_done_twice_or_for_nothing(is_training, trains_head, products):
    from torch.utils.flop_counter import FlopCounterMode

    (hidden, weight, _), targets = case()
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(bool(is_training)):
        head = weight.requires_grad_(bool(trains_head))
        loss = kernel.linear_cross_entropy(hidden, head, None, targets, dtype=torch.float32)
        if is_training:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * 37 * 16 * 101


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_compiled_softmax_of_a_gpu_agrees(cap):
    assert_matches(*case("cuda"), cap=cap, compiled=True)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_that_softmax_is_one_graph_that_computes_what_the_eager_one_does(cap):
    logits, targets = torch.randn(5, 64), torch.randint(60, (5, 1))
    logits[:, 60:] = -torch.inf
    traced = torch.compile(kernel._to_gradient, dynamic=True, fullgraph=True, backend="eager")
    copy = logits.clone()
    torch.testing.assert_close((traced(copy, targets, cap), copy), (kernel._to_gradient(logits, targets, cap), logits))
