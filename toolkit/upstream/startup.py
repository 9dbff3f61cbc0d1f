"""Settings that have to be in place before transformers is imported."""

import logging
import os
import warnings


def calm_libraries() -> None:
    """Keep imports from fetching code and from printing what concerns nobody."""
    # Otherwise from_pretrained downloads kernels from the Hub and runs them, which also fails on offline nodes.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # On CPUs with AVX512-BF16, importing bitsandbytes does the same for an inference kernel that we never use.
    os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    # Our own messages cover what matters in its warnings, such as weights that are missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # transformers imports torchao wherever it is installed, and that import complains about CUDA kernels and enums.
    logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
    # Accelerate does the same with DeepSpeed, which then prints to standard output that it found no GPU.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())
    # One library's deprecated call to another, and advice on a collective that torch itself chose.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"(accelerate|deepspeed|torch\.distributed)\.")
    logging.getLogger("torch.distributed.tensor._redistribute").addFilter(
        lambda record: "_NormPartial" not in record.getMessage()
    )
