"""Settings of torch's compiler that have no public name, and a switch that it must be able to read."""

import torch
from torch import nn

_VARIANTS_OF_A_BLOCK = 8


def compile_block(block: nn.Module, blocks: int) -> None:
    """In place, so that parameters keep their names. Blocks that are alike share one compilation."""
    from torch._dynamo import config

    # The limits count all blocks together, and past them the rest run uncompiled. Blocks may differ in a constant,
    # as GPT-2's do when attention is scaled by depth.
    variants = _VARIANTS_OF_A_BLOCK * blocks
    config.recompile_limit = max(config.recompile_limit, variants)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, variants)
    # Under DDP a graph would be cut up at every 25 MB of weights. Gradients already travel between blocks.
    config.optimize_ddp = False
    block.compile()


def allow_tf32(allowed: bool) -> None:
    """`TrainingArguments(tf32=True)` sets `fp32_precision`, after which reading these older flags raises an error.

    The compiler reads them for a GPU's matrix products, at least in torch 2.9 and 2.10.
    """
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
