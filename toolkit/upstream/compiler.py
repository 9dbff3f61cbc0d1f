"""Settings of torch's compiler that have no public name, and a switch that it must be able to read."""

import os
from contextlib import suppress
from pathlib import Path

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
    # A kernel for any shape would replace the first one on the way, and a resumed run would round differently.
    block.compile(dynamic=False)


def keep_compiled_code_in(folder: Path) -> None:
    """The default is a node's temporary folder, which a requeued job does not see again. A user's choice stays."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch writes its default into the variable as soon as anything asks for it.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.absolute())


def allow_tf32(allowed: bool) -> None:
    """`TrainingArguments(tf32=True)` sets `fp32_precision`, after which reading these older flags raises an error.

    The compiler reads them for a GPU's matrix products, at least in torch 2.9 and 2.10.
    """
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
