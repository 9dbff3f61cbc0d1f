"""Whether a recipe continues the run that is in its `output_dir`."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from toolkit.recipe.schema import Recipe
from toolkit.runs.record import Fingerprints

# Settings that leave the result as it is, up to rounding. A key that is not listed is taken to change it.
_FREE = (
    "output_dir",
    "data.cache",
    "samples*",
    "export*",
    "hub*",
    "parallel.*",
    "training.per_device_*",
    "training.logging_*",
    "training.save_*",
    "training.dataloader_*",
    "training.ddp_*",
    "training.torch_*",
    "training.keep_every_steps",
    "training.load_best_model_at_end",
    "training.activation_checkpointing",
    "training.full_determinism",
    "training.disable_tqdm",
    "training.report_to",
    "training.run_name",
    "training.project",
    "training.eval_on_start",
    "training.use_cpu",
    "training.bf16",
    "training.tf32",
    # Compared as a number of steps.
    "training.max_steps",
    "training.num_train_epochs",
)
# These only matter through the content that they lead to, so files may move.
_DATA = ("data.*", "tokenizer.*")
_BASE_MODEL = ("model.name", "model.revision")
_LOCATIONS = ("output_dir", "data.train", "data.validation", "data.cache", "tokenizer.*", *_BASE_MODEL)
_EVALUATION = ("training.eval_*",)


def _settings(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _show(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value) and value:
        return ", ".join(str(item["path"]) for item in value)
    return "unset" if value is None else str(value)


def shared_settings(recipe: Recipe) -> dict[str, Any]:
    """What every process of one launch must agree on. Files may lie elsewhere on each node."""
    return {key: value for key, value in _settings(recipe.model_dump()) if not _matches(key, _LOCATIONS)}


def _changed_settings(before: Recipe, after: Recipe) -> dict[str, str]:
    """Each key that differs, with a line that shows both values."""
    old, new = (dict(_settings(recipe.model_dump())) for recipe in (before, after))
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return {key: f"{key}: {_show(old.get(key))} -> {_show(new.get(key))}" for key in keys}


def differences(before: Recipe, learnt_from: Fingerprints, after: Recipe, learns_from: Fingerprints) -> list[str]:
    """The changes that would make the rest of the run another run."""
    free: tuple[str, ...] = _FREE
    found = []
    picks_best = before.training.load_best_model_at_end and after.training.load_best_model_at_end
    if before.training.early_stopping_patience is None and not picks_best:
        free += _EVALUATION
    if learns_from.data == learnt_from.data:
        free += _DATA
    else:
        found.append("the prepared data (its files, tokenizer or layout) is not the same")
    if learns_from.base_model == learnt_from.base_model:
        free += _BASE_MODEL
    else:
        found.append("the base model's weights or config are not the same")
    found += [line for key, line in _changed_settings(before, after).items() if not _matches(key, free)]
    return found
