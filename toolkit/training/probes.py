"""Trying the model on a few tokens, since some architectures run without complaint and see what they must not."""

import torch
from torch import nn

from toolkit.errors import InputError
from toolkit.models.blueprint import Blueprint
from toolkit.runs.patience import describe
from toolkit.training.loss import NextTokenLoss

# A difference counts when it is this share of the one that real dependence makes.
_LEAK = 0.02
_SHIFT = 0.3
# It must also be this many times that between two equal passes, since some GPU kernels add in no fixed order.
_NOISE = 3


@torch.no_grad()
def check_attention(model: nn.Module, loss: NextTokenLoss, blueprint: Blueprint, device: torch.device) -> None:
    """The model must not see later tokens, nor, in a packed row, other examples."""
    recipe, tokens = blueprint.recipe, blueprint.tokenizer_size
    half = min(recipe.data.sequence_length // 2, 8)
    a, b, c = (torch.arange(3 * half).view(3, half) * 7 + 3) % tokens
    if torch.equal(a, c):
        c = (a + 1) % tokens
    restarting, running = torch.arange(half).repeat(2), torch.arange(2 * half)

    def halves(*rows: tuple[torch.Tensor, torch.Tensor], positions: list[torch.Tensor] | None = None) -> torch.Tensor:
        batch = {"input_ids": torch.stack([torch.cat(row) for row in rows])}
        batch["labelled"] = torch.arange(batch["input_ids"].numel())
        if positions:
            batch["position_ids"] = torch.stack(positions)
        try:
            logits = loss.logits(model, {key: tensor.to(device) for key, tensor in batch.items()})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                "model.config",
                f"this model fails on its first tokens: {describe(error)}",
                "Set what its architecture needs; some, such as roberta, need a pad_token_id.",
            ) from error
        return logits.view(len(rows), 2, -1)

    model.eval()
    # Rounding may depend on a row's place in its pass, as in a ring all-reduce, and with 8 bits on the other rows.
    # So the rows that are compared have the same place, in passes that hold the same rows.
    ba, _, ab, _ = halves((b, a), (b, c), (a, b), (c, b))
    bc, _, cb, _ = halves((b, c), (b, a), (c, b), (a, b))
    again, *_ = halves((b, a), (b, c), (a, b), (c, b))
    tolerance = max(_LEAK * _distance(ab[1], cb[1]), _NOISE * _distance(ba[0], again[0]))
    if _distance(ba[0], bc[0]) > tolerance:
        raise InputError(
            "model",
            "this model sees the tokens that it is asked to predict.",
            "Choose a decoder-only model; an encoder such as BERT needs model.config.is_decoder: true.",
        )
    if recipe.data.packing and (recipe.task == "sft" or recipe.data.isolate_documents):
        positions = [restarting, restarting, running]
        after_a, _, alone = halves((a, b), (c, b), (b, a), positions=positions)
        after_c, *_ = halves((c, b), (a, b), (b, a), positions=positions)
        leaks = _distance(after_a[1], after_c[1]) > tolerance
        if leaks or _distance(after_a[1], alone[0]) > _SHIFT * _distance(ab[1], ba[0]):
            raise InputError(
                "data.packing",
                "this architecture cannot keep the examples of a packed row apart.",
                "Set data.packing to false.",
            )


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float(torch.dist(first.float(), second.float()))
