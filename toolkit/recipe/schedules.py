"""What each learning-rate schedule takes in `lr_scheduler_kwargs`."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

SCHEDULE_KEYS: dict[str, tuple[str, ...]] = {
    "linear": (),
    "cosine": ("num_cycles",),
    "cosine_with_restarts": ("num_cycles",),
    "cosine_with_min_lr": ("min_lr", "min_lr_rate", "num_cycles"),
    "cosine_warmup_with_min_lr": ("min_lr", "min_lr_rate", "warmup_lr_rate", "num_cycles"),
    "polynomial": ("lr_end", "power"),
    "constant": (),
    "constant_with_warmup": (),
    "inverse_sqrt": ("timescale",),
    "warmup_stable_decay": (
        "num_decay_steps",
        "num_stable_steps",
        "warmup_type",
        "decay_type",
        "min_lr_ratio",
        "num_cycles",
    ),
    "step": ("gamma", "step_size"),
}
NEEDS_ONE_OF: dict[str, tuple[str, ...]] = {
    "cosine_with_min_lr": ("min_lr", "min_lr_rate"),
    "cosine_warmup_with_min_lr": ("min_lr", "min_lr_rate"),
    "step": ("gamma",),
}
POLYNOMIAL_LR_END = 1e-7

_Share = Annotated[float, Field(ge=0, le=1)]
_Curve = Literal["linear", "cosine", "1-sqrt"]
KEY_TYPES: dict[str, Any] = {
    "num_cycles": PositiveFloat,
    "min_lr": NonNegativeFloat,
    "min_lr_rate": _Share,
    "min_lr_ratio": _Share,
    "warmup_lr_rate": _Share,
    "lr_end": NonNegativeFloat,
    "power": PositiveFloat,
    "timescale": PositiveFloat,
    "num_decay_steps": NonNegativeFloat,
    "num_stable_steps": NonNegativeFloat,
    "gamma": Annotated[float, Field(gt=0, le=1)],
    "step_size": PositiveInt,
    "warmup_type": _Curve,
    "decay_type": _Curve,
}
