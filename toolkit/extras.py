"""Optional parts, each named with its install command when it is missing."""

from importlib.util import find_spec

from toolkit.errors import InputError

_MODULES = {
    "s3": "s3fs",
    "gcs": "gcsfs",
    "quant": "bitsandbytes",
    "deepspeed": "deepspeed",
    "fp8": "torchao",
    "eval": "evaluate",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "tpu": "torch_xla",
}


def require_extra(extra: str, place: str) -> None:
    """Stop unless `extra`, which the setting at `place` needs, is installed."""
    module = _MODULES[extra]
    if find_spec(module) is None:
        raise InputError(
            place,
            f"this needs {module}, which is not installed.",
            f"In the toolkit's checkout, run: pip install '.[{extra}]'",
        )
