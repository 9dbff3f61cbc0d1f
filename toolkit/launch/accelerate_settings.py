"""What `accelerate launch` exports from a user's config: each setting is honoured, or refused by its name."""

import math
from collections.abc import Mapping, MutableMapping
from typing import Any

from toolkit.console import say
from toolkit.errors import InputError, Problem
from toolkit.recipe.parallel import ParallelConfig, Strategy
from toolkit.recipe.schema import Recipe
from toolkit.recipe.training import TrainingConfig

_PLACE = "Accelerate config"
_PREFIXES = (
    "ACCELERATE_CONFIG_DS_FIELDS",
    "ACCELERATE_DEEPSPEED_",
    "ACCELERATE_DYNAMO_",
    "ACCELERATE_FP8_",
    "ACCELERATE_GRADIENT_",
    "ACCELERATE_MIXED_PRECISION",
    "ACCELERATE_USE_",
    "FSDP_",
    "MEGATRON_LM_",
    "PARALLELISM_CONFIG_",
)
_UNSET = ("", "no", "none", "auto")
_REMOVE = "Remove it."
_OFFLOAD = "Write `cpu` or `none`."
# For each variable: its name in a config, the values that say what happens anyway, and the remedy for any other.
_FIXED = {
    "ACCELERATE_USE_MEGATRON_LM": ("distributed_type MEGATRON_LM", ("false",), "Use FSDP, and parallel.tensor."),
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", ("bf16", "fp8"), "Remove it; training.bf16 decides."),
    "ACCELERATE_FP8_BACKEND": ("fp8_config.backend", ("ao",), "Remove it; training.fp8 uses torchao."),
    "ACCELERATE_DYNAMO_BACKEND": ("dynamo_backend", ("inductor",), "Remove it; training.torch_compile decides."),
    "ACCELERATE_DYNAMO_MODE": ("dynamo_mode", ("default",), _REMOVE),
    "ACCELERATE_DYNAMO_USE_FULLGRAPH": ("dynamo_use_fullgraph", ("false",), _REMOVE),
    "ACCELERATE_DYNAMO_USE_DYNAMIC": ("dynamo_use_dynamic", ("false",), _REMOVE),
    "FSDP_VERSION": ("fsdp_version", ("2",), "FSDP1 is Accelerate's default; write `fsdp_version: 2`."),
    "FSDP_SHARDING_STRATEGY": ("fsdp_sharding_strategy", ("full_shard", "1", "hybrid_shard", "4"), _REMOVE),
    "FSDP_RESHARD_AFTER_FORWARD": ("fsdp_reshard_after_forward", ("true", "full_shard"), _REMOVE),
    "FSDP_AUTO_WRAP_POLICY": ("fsdp_auto_wrap_policy", ("transformer_based_wrap",), "Remove it; blocks are sharded."),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": ("fsdp_transformer_layer_cls_to_wrap", (), "Remove it; the blocks are found."),
    "FSDP_BACKWARD_PREFETCH": ("fsdp_backward_prefetch", ("backward_pre",), _REMOVE),
    "FSDP_FORWARD_PREFETCH": ("fsdp_forward_prefetch", ("false",), _REMOVE),
    "FSDP_STATE_DICT_TYPE": ("fsdp_state_dict_type", ("sharded_state_dict",), "Remove it; model/ is whole anyway."),
    "FSDP_USE_ORIG_PARAMS": ("fsdp_use_orig_params", ("true",), _REMOVE),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": ("fsdp_activation_checkpointing_offload", ("false",), _REMOVE),
    "FSDP_IGNORED_MODULES": ("fsdp_ignored_modules", (), _REMOVE),
    "PARALLELISM_CONFIG_CP_SIZE": ("parallelism_config_cp_size", ("1",), "Remove it: no context parallelism."),
    "PARALLELISM_CONFIG_SP_SIZE": ("parallelism_config_sp_size", ("1",), "Remove it: no sequence parallelism."),
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": ("deepspeed_config_file", (), "Write `zero_stage: 2` or `3` instead."),
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": ("zero_stage", ("2", "3"), "Write 2 or 3, or use DDP."),
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": ("offload_optimizer_device", ("cpu",), _OFFLOAD),
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": ("offload_param_device", ("cpu",), _OFFLOAD),
    "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL": ("zero3_save_16bit_model", ("false",), _REMOVE),
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": ("deepspeed_moe_layer_cls_names", (), _REMOVE),
}
# Each variable and value, its name in a config, the key that it switches on, and whether a silent recipe follows.
_SWITCHES = (
    ("ACCELERATE_MIXED_PRECISION", "bf16", "mixed_precision", "bf16", True),
    ("ACCELERATE_MIXED_PRECISION", "fp8", "mixed_precision", "fp8", False),
    ("ACCELERATE_DYNAMO_BACKEND", "inductor", "dynamo_backend", "torch_compile", False),
    ("ACCELERATE_USE_CPU", "true", "use_cpu", "use_cpu", True),
    ("FSDP_ACTIVATION_CHECKPOINTING", "true", "fsdp_activation_checkpointing", "activation_checkpointing", True),
)


def is_accelerate_launch(environ: Mapping[str, str]) -> bool:
    marks = ("ACCELERATE_DYNAMO_MODE", "ACCELERATE_CONFIG_DS_FIELDS")
    return "ACCELERATE_MIXED_PRECISION" in environ and any(mark in environ for mark in marks)


def forget_accelerate(environ: MutableMapping[str, str]) -> None:
    """The worker applies strategy and precision itself, and Trainer would do so a second time."""
    for name in [name for name in environ if name.startswith(_PREFIXES)]:
        del environ[name]


def reconcile(recipe: Recipe, environ: Mapping[str, str], size: int) -> tuple[Recipe, ParallelConfig]:
    """The recipe with what it adopts from the config, and the strategy for `size` processes."""
    config = _Config(environ)
    config.refuse_unsupported()
    config.raise_problems()
    parallel = config.parallel(size) or recipe.parallel
    training = recipe.training.model_copy(update=config.adopted(recipe.training))
    config.compare_clipping(training)
    config.compare_accumulation(training, max(size // parallel.tensor, 1))
    config.raise_problems()
    if any(getattr(parallel, key) != getattr(recipe.parallel, key) for key in recipe.parallel.model_fields_set):
        say(f"The {_PLACE} overrides the recipe's `parallel`: {_describe(parallel)}, not {_describe(recipe.parallel)}.")
    for notice in config.notices:
        say(notice)
    return recipe.model_copy(update={"training": training}), parallel


def _describe(parallel: ParallelConfig) -> str:
    options = parallel.model_dump(exclude={"strategy"}, exclude_defaults=True)
    details = ", ".join(f"{key}: {str(value).lower()}" for key, value in options.items())
    return f"{parallel.strategy} ({details})" if details else parallel.strategy


class _Config:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.notices: list[str] = []
        self._problems: list[Problem] = []
        self._environ = environ
        self._values = {name: value.lower() for name, value in environ.items() if value.lower() not in _UNSET}

    def raise_problems(self) -> None:
        if self._problems:
            raise InputError.of(self._problems)

    def refuse_unsupported(self) -> None:
        for variable, (name, accepted, remedy) in _FIXED.items():
            if variable in self._values and self._values[variable] not in accepted:
                self._refuse(name, f"`{self._environ[variable]}` is not supported.", remedy)

    def parallel(self, size: int) -> ParallelConfig | None:
        """None where Accelerate named no strategy."""
        replicas, shards, tensor = (
            max(int(self._number(f"PARALLELISM_CONFIG_{part}_SIZE") or 1), 1)
            for part in ("DP_REPLICATE", "DP_SHARD", "TP")
        )
        if shards > 1 and replicas * shards * tensor != size:
            cause = f"{replicas} replicas of {shards} shards of {tensor} tensor parts are not {size} processes."
            self._refuse("parallelism_config_dp_shard_size", cause, "Remove it; it follows from the rest.")
        if self._is_on("ACCELERATE_USE_FSDP"):
            is_hybrid = replicas > 1 or self._values.get("FSDP_SHARDING_STRATEGY") in ("hybrid_shard", "4")
            return ParallelConfig(
                strategy="hsdp" if is_hybrid else "fsdp",
                replicas=replicas if replicas > 1 else None,
                tensor=tensor,
                offload=self._is_on("FSDP_OFFLOAD_PARAMS"),
            )
        is_zero = self._is_on("ACCELERATE_USE_DEEPSPEED")
        if shards > 1 or (replicas > 1 and (is_zero or replicas * tensor != size)):
            self._refuse("parallelism_config", "Its shards and replicas need FSDP.", "Write `distributed_type: FSDP`.")
        if is_zero:
            return self._zero(tensor)
        return ParallelConfig(tensor=tensor) if is_accelerate_launch(self._environ) else None

    def _zero(self, tensor: int) -> ParallelConfig:
        strategy: Strategy = "zero3" if self._values.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") == "3" else "zero2"
        optimizer, parameters = (
            f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE" in self._values for part in ("OPTIMIZER", "PARAM")
        )
        if strategy == "zero2" and parameters:
            self._refuse("offload_param_device", "ZeRO-2 keeps the parameters on the device.", "Write `none`.")
        if strategy == "zero3" and parameters != optimizer:
            cause = "ZeRO-3 offloads parameters and optimizer together."
            self._refuse("offload_param_device", cause, "Give it the value of offload_optimizer_device.")
        return ParallelConfig(strategy=strategy, tensor=tensor, offload=optimizer)

    def adopted(self, training: TrainingConfig) -> dict[str, Any]:
        adopted = {}
        for variable, value, name, key, is_adoptable in _SWITCHES:
            if self._values.get(variable) != value or getattr(training, key):
                continue
            if key in training.model_fields_set:
                self._contradict(key, "false", f"{name}: {value}")
            elif is_adoptable:
                adopted[key] = True
                self.notices.append(f"The {_PLACE} has `{name}: {value}`, so training.{key} is true.")
            else:
                self._refuse(name, f"`{value}` is for the recipe to ask.", f"Remove it, and set training.{key}=true.")
        return adopted

    def compare_clipping(self, training: TrainingConfig) -> None:
        asked, norm = self._number("ACCELERATE_GRADIENT_CLIPPING"), training.max_grad_norm
        if asked is None or asked == norm:
            return
        if "max_grad_norm" in training.model_fields_set:
            self._contradict("max_grad_norm", f"{norm:g}", f"gradient_clipping: {asked:g}")
        else:
            self._overrule(f"gradient_clipping: {asked:g}", f"training.max_grad_norm is {norm:g}")

    def compare_accumulation(self, training: TrainingConfig, data_size: int) -> None:
        asked = self._number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
        if asked is None:
            return
        rows, micro_batch = training.global_batch_size, training.per_device_train_batch_size
        setting = f"gradient_accumulation_steps: {asked:g}"
        if micro_batch is None or "global_batch_size" not in training.model_fields_set:
            self._overrule(setting, f"accumulation follows from training.global_batch_size, which is {rows}")
        elif asked != (passes := math.ceil(rows / data_size / micro_batch)):
            arithmetic = f"{rows}, which {data_size} processes with {micro_batch} rows each take in {passes} passes"
            self._contradict("global_batch_size", arithmetic, setting)

    def _is_on(self, variable: str) -> bool:
        return self._values.get(variable) in ("true", "1")

    def _number(self, variable: str) -> float | None:
        try:
            return float(self._values[variable]) if variable in self._values else None
        except ValueError:
            name = variable.removeprefix("ACCELERATE_").lower()
            self._refuse(name, f"`{self._environ[variable]}` is not a number.", "Correct it.")
            return None

    def _refuse(self, name: str, cause: str, remedy: str) -> None:
        self._problems.append(Problem(f"{_PLACE}: {name}", cause, remedy))

    def _contradict(self, key: str, value: str, setting: str) -> None:
        cause = f"It is {value}, but the {_PLACE} has `{setting}`."
        self._problems.append(Problem(f"training.{key}", cause, "Remove that from the config; the recipe decides."))

    def _overrule(self, setting: str, instead: str) -> None:
        self.notices.append(f"The {_PLACE}'s `{setting}` does not apply. The recipe decides: {instead}.")
