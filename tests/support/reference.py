"""Training as a short PyTorch loop that shares no code with the trainer."""

import torch
from torch.nn.functional import cross_entropy

from toolkit.data.order import BatchOrder
from toolkit.data.prepare import prepare_data
from toolkit.data.tokenizer import load_tokenizer


def sequences_of(rows):
    """Each segment of each row as a sequence of its own: its tokens and its labels."""
    for row in rows:
        tokens, labels = torch.tensor(row.input_ids).long(), torch.tensor(row.labels).long()
        yield from zip(tokens.split(row.segment_lengths), labels.split(row.segment_lengths), strict=True)


def mean_loss(model, rows):
    """One sequence at a time, with no packing and no padding."""
    total, count = 0, 0
    for tokens, labels in sequences_of(rows):
        total = total + cross_entropy(model(tokens[None]).logits[0, :-1], labels[1:], reduction="sum")
        count += (labels[1:] != -100).sum()
    return total / count


def reference_run(model, recipe):
    """The losses of each step, and the validation loss at the end. The schedule is linear, without warmup."""
    training = recipe.training
    data = prepare_data(recipe, load_tokenizer(recipe))
    order = BatchOrder(data.train, training.global_batch_size, training.seed)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": training.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups)
    losses = {}
    for step in range(training.max_steps):
        for group in optimizer.param_groups:
            group["lr"] = training.learning_rate * (1 - step / training.max_steps)
        loss = mean_loss(model, order.rows_of_step(step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, training.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses[step + 1] = loss.item()
    with torch.no_grad():
        return losses, mean_loss(model, data.validation).item()
