"""What a forward pass keeps for the backward pass, measured by running the model's own code without memory.

One block of each kind is run, so a 70B model costs what a small one does, and no architecture needs a formula.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import NewGELUActivation

from toolkit.planning.inventory import Inventory, Weight
from toolkit.planning.setting import Setting
from toolkit.planning.target import Target
from toolkit.training.kernels.attention import can_replace_attention
from toolkit.training.kernels.layers import make_layers_lean
from toolkit.upstream.fake_tensors import Allocations, faking

_ATTENTION = "planned"
_QUERIES_AT_ONCE = 128
_DTYPES = {2: torch.bfloat16, 4: torch.float32}
# The values that a token leaves behind, for each input and output of a block's matrices, as in Llama and GPT-2.
_VALUES_PER_FEATURE = 1.5


@dataclass(frozen=True)
class Activations:
    """Bytes, without the loss."""

    kept: float
    """At the end of the forward pass."""
    working: float
    """What the backward pass through one block adds, its recomputation included."""
    of_one_block: float


_measured: WeakKeyDictionary[Inventory, dict[object, Activations]] = WeakKeyDictionary()


def measure_activations(setting: Setting, rows: int) -> Activations:
    recipe, known = setting.recipe, _measured.setdefault(setting.inventory, {})
    widths = tuple(_traced_width(setting, weight) for weight in setting.inventory.weights)
    checkpointing, length = recipe.training.activation_checkpointing, recipe.data.sequence_length
    key = (
        rows,
        length,
        checkpointing,
        setting.bf16,
        setting.tensor,
        setting.target.kind,
        setting.target.is_xla,
        _is_lean(setting),
        widths,
    )
    if key not in known:
        try:
            known[key] = _trace(setting, rows)
        # Code that branches on values, as a mixture of experts does, cannot run without them, and fails in any way.
        except Exception:
            known[key] = guess_activations(setting, rows)
    return known[key]


def guess_activations(setting: Setting, rows: int) -> Activations:
    """From the shapes of the weights alone."""
    inventory, recipe = setting.inventory, setting.recipe
    tokens, blocks = rows * recipe.data.sequence_length, max(len(inventory.blocks), 1)
    matrices = [each for each in inventory.weights if len(each.shape) > 1 and (each.block or not inventory.blocks)]
    experts = getattr(inventory.base.config.get_text_config(), "num_experts_per_tok", None) or 1
    features = sum(sum(each.shape[-2:]) * (experts if len(each.shape) == 3 else 1) for each in matrices)
    total = tokens * features * _VALUES_PER_FEATURE * setting.compute_width / setting.tensor
    total += setting.bf16 * sum(2 * setting.sliced(each) for each in matrices if _traced_width(setting, each) == 4)
    if recipe.training.activation_checkpointing:
        inputs = tokens * inventory.head.shape[-1] * 4
        return Activations(inputs * blocks, 1.5 * total / blocks, inputs)
    return Activations(total, total / blocks / 2, total / blocks)


def _traced_width(setting: Setting, weight: Weight) -> int:
    """A quantized layer keeps no more than a frozen one in the type of the arithmetic."""
    return setting.compute_width if setting.is_quantized(weight) else int(setting.working_width(weight))


def _is_lean(setting: Setting) -> bool:
    """Compiled blocks are taken to keep as much as plain ones, which errs on the safe side."""
    return setting.tensor == 1 and not setting.target.is_xla and not setting.is_compiled


def _trace(setting: Setting, rows: int) -> Activations:
    inventory, recipe = setting.inventory, setting.recipe
    model, blocks, alike = inventory.base, list(inventory.blocks.values()), _first_alike(inventory)
    skipped = [block for index, block in enumerate(blocks) if alike[index] != index]
    allocations = Allocations()
    on_entry: dict[int, int] = {}

    def note_entry(index: int, *_: Any) -> None:
        on_entry.setdefault(index, allocations.live)

    with ExitStack() as stack, warnings.catch_warnings(action="ignore"), torch.enable_grad():
        stack.enter_context(_as_in_training(setting, skipped))
        for index, block in enumerate(blocks):
            stack.enter_context(block.register_forward_pre_hook(partial(note_entry, index)))
        stack.enter_context(faking())
        stack.enter_context(_with_fake_weights(setting, skipped))
        input_ids = torch.zeros(rows, recipe.data.sequence_length, dtype=torch.long)
        with allocations:
            with torch.autocast("cpu", torch.bfloat16, enabled=setting.bf16):
                hidden = model.get_decoder()(input_ids=input_ids, use_cache=False)[0]
                kept = allocations.live  # With autocast's copies of the weights.
            allocations.peak = before_backward = allocations.live
            if hidden.requires_grad:
                hidden.backward(torch.empty_like(hidden))
    left_by = [on_entry[first + 1] - on_entry[first] for index, first in enumerate(alike) if first != index]
    kept += sum(left_by)
    return Activations(kept, allocations.peak - before_backward, max(left_by, default=kept / max(len(blocks), 1)))


def _first_alike(inventory: Inventory) -> list[int]:
    """For each block, the first with the same weights. Until a weight is trained, blocks keep less."""
    kinds: list[object] = []
    is_reached = any(weight.is_embedding for weight in inventory.trained)
    for block in inventory.blocks.values():
        kinds.append((is_reached, [(parameter.shape, parameter.requires_grad) for parameter in block.parameters()]))
        is_reached |= any(parameter.requires_grad for parameter in block.parameters())
    return [kinds.index(kind) for kind in kinds]


@contextmanager
def _as_in_training(setting: Setting, skipped: list[nn.Module]) -> Iterator[None]:
    """With stand-ins that keep what `training.kernels` keep, and with the `skipped` blocks handing their input on."""
    inventory = setting.inventory
    model = inventory.base.train()
    AttentionInterface.register(_ATTENTION, partial(_attend, target=setting.target))
    AttentionMaskInterface.register(_ATTENTION, lambda **_: None)
    if can_replace_attention(model) and not setting.recipe.training.neftune_noise_alpha:
        model.set_attn_implementation(_ATTENTION)
    if setting.recipe.training.activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    elif model.is_activation_checkpointing:
        model.activation_checkpointing_disable()
    rest: list[tuple[Any, ...] | None] = [None]

    def note_form(block: nn.Module, inputs: Any, output: Any) -> None:
        rest[0] = None if isinstance(output, Tensor) else tuple(output[1:])

    def hand_on(hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return hidden_states if rest[0] is None else (hidden_states, *rest[0])

    with ExitStack() as stack:
        for block in inventory.blocks.values():
            stack.enter_context(block.register_forward_hook(note_form))
        stack.callback(lambda: [vars(module).pop("forward", None) for module in model.modules()])
        for block in inventory.blocks.values() if _is_lean(setting) else ():
            make_layers_lean(block, torch.device("meta"), adapters=setting.family != "zero3")
        for module in model.modules():
            if isinstance(module, nn.Dropout) and module.p:
                vars(module)["forward"] = _drop_out
            elif isinstance(module, NewGELUActivation):
                vars(module)["forward"] = nn.functional.gelu
        for block in skipped:
            block.forward = hand_on
        # The embedding's own gradient comes last, when the activations are gone, so it is left out here.
        if any(weight.is_embedding for weight in inventory.trained):
            stack.enter_context(model.get_input_embeddings().register_forward_hook(_wanting_gradient))
        yield


@contextmanager
def _with_fake_weights(setting: Setting, skipped: list[nn.Module]) -> Iterator[None]:
    inventory = setting.inventory
    unused = {module for block in skipped for module in block.modules()}
    plan = inventory.base.config.get_text_config().base_model_tp_plan or {}
    with ExitStack() as stack:
        for path, module in inventory.base.named_modules():
            if module in unused:
                continue
            for name, parameter in list(module.named_parameters(recurse=False)):
                weight = inventory.by_parameter[parameter]
                shape = _slice_of(weight, path, plan, setting.tensor)
                values = torch.empty(shape, dtype=_DTYPES[_traced_width(setting, weight)])
                fake = nn.Parameter(values, weight.is_trained and not weight.is_embedding)
                if fake.requires_grad:  # Gradients are counted apart.
                    fake.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
                setattr(module, name, fake)
                stack.callback(setattr, module, name, parameter)
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
                stack.callback(setattr, module, name, buffer)
        yield


def _slice_of(weight: Weight, path: str, plan: dict[str, str], ways: int) -> list[int]:
    """The shape of one device's part under tensor parallelism."""
    shape = list(weight.shape)
    style = next((style for key, style in plan.items() if f"{key.rpartition('*')[2]}." in f"{path}."), None)
    if weight.block and style == "colwise" and "lora_A" not in path:
        shape[0] //= ways
    elif weight.block and style == "rowwise" and "lora_B" not in path and len(shape) == 2:
        shape[1] //= ways
    return shape


def _wanting_gradient(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.requires_grad_().clone()  # Some models add to it in place.


def _drop_out(values: Tensor) -> Tensor:
    """Keeps a byte for each value, whatever the rate."""
    return torch.native_dropout(values, 0.5, True)[0]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, target: Target, dropout: float = 0, **__: Any
) -> tuple[Tensor, None]:
    query, key, length = query.to(value.dtype), key.to(value.dtype), query.shape[2]
    # A CPU has no fused kernel with dropout, and keeps the causal half of the scores. XLA keeps them all.
    is_halved = bool(dropout) and target.kind == "cpu" and not target.is_xla
    if is_halved or target.is_xla:
        span = length // 2 + _QUERIES_AT_ONCE // 2 if is_halved else length
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        scores = query @ key[:, :, :span].mT
        if dropout:  # Its mask is kept too.
            scores = _drop_out(scores)
        output = scores.softmax(-1, dtype=None if is_halved else torch.float32).to(value.dtype) @ value[:, :, :span]
    else:
        output = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None
