"""A recipe's `training` section as `TrainingArguments`."""

from transformers import TrainingArguments

from toolkit.training.hardware import choose_tf32
from toolkit.training.strategies.strategy import Strategy
from toolkit.upstream.compiler import allow_tf32

# These mean to Trainer what they mean in a recipe. The rest are carried out by our own callbacks.
_PASSED_ON = {
    "learning_rate",
    "warmup_steps",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "neftune_noise_alpha",
    "seed",
    "activation_checkpointing",
    "full_determinism",
    "torch_empty_cache_steps",
    "dataloader_pin_memory",
    "logging_first_step",
    "eval_on_start",
}
# On a CPU a reading thread would only take turns with the training.
_STEPS_AHEAD = {"cuda": 2}


class OneDeviceArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """A process drives one device. With more in sight, Trainer would wrap the model in DataParallel."""
        return min(super().n_gpu, 1)

    @property
    def place_model_on_device(self) -> bool:
        """It is built there, and a sharded or offloaded model must not be moved."""
        return False


def training_arguments(
    strategy: Strategy, micro_batch: int, passes: int, steps: int, scratch: str
) -> TrainingArguments:
    training, device = strategy.blueprint.recipe.training, strategy.world.device
    if (tf32 := choose_tf32(training, device, bf16=strategy.bf16)) is not None:
        allow_tf32(tf32)
    ahead = training.dataloader_num_workers
    return OneDeviceArguments(
        **training.model_dump(include=_PASSED_ON),
        **strategy.arguments(micro_batch, passes),
        output_dir=scratch,
        max_steps=steps,
        per_device_train_batch_size=micro_batch,
        per_device_eval_batch_size=training.per_device_eval_batch_size or micro_batch,
        gradient_accumulation_steps=passes,
        use_cpu=device.type != "cuda",
        optim="adamw_torch_fused" if training.optim == "muon" else training.optim,
        dataloader_num_workers=_STEPS_AHEAD.get(device.type, 0) if ahead is None else ahead,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        # It would replace a non-finite loss by an average, and wait for the device at every pass to do so.
        logging_nan_inf_filter=False,
    )
