"""A run's `setup/`: all that a model folder needs besides its weights, kept from the first step on."""

import copy
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerBase

from toolkit.data.chat import stop_token_ids
from toolkit.errors import InputError
from toolkit.models.blueprint import Blueprint
from toolkit.recipe.schema import Recipe
from toolkit.release.files import is_inside, local_files
from toolkit.release.origins import Base, find_base, hub_names
from toolkit.runs.checkpoints import StoredFile
from toolkit.runs.folder import RunFolder
from toolkit.runs.pretrained import CONFIG

SETUP = "setup"
_FACTS = "setup.json"


class _Facts(BaseModel):
    tokenizer_size: int
    new_tokens: list[int]
    base: Base | None
    hub_names: list[str]
    files: dict[str, StoredFile]


@dataclass(frozen=True)
class Setup:
    blueprint: Blueprint
    base: Base | None
    hub_names: list[str]
    companions: Mapping[str, bytes]
    """The files of the tokenizer, its template and the generation config."""

    @classmethod
    def of(cls, blueprint: Blueprint, tokenizer: PreTrainedTokenizerBase) -> "Setup":
        with tempfile.TemporaryDirectory() as scratch:
            _generation_config(blueprint, tokenizer).save_pretrained(scratch)
            _with_context(blueprint, tokenizer).save_pretrained(scratch)
            companions = {name: path.read_bytes() for name, path in local_files(Path(scratch)).items()}
        model = blueprint.recipe.model
        base = find_base(model.name, "model.name", model.revision) if model.name else None
        return cls(blueprint, base, hub_names(blueprint.recipe), companions)

    def files(self) -> dict[str, bytes]:
        """By their names in the run folder, in the order in which to write them."""
        contents = {**self.companions, CONFIG: self.blueprint.config.to_json_string().encode()}
        facts = _Facts(
            tokenizer_size=self.blueprint.tokenizer_size,
            new_tokens=self.blueprint.new_tokens,
            base=self.base,
            hub_names=self.hub_names,
            files={name: StoredFile.of(content) for name, content in contents.items()},
        )
        contents[_FACTS] = facts.model_dump_json(indent=2).encode()
        return {f"{SETUP}/{name}": content for name, content in contents.items()}

    def write_companions(self, target: Path) -> None:
        for name, content in self.companions.items():
            (target / name).parent.mkdir(exist_ok=True)
            (target / name).write_bytes(content)


def read_setup(folder: RunFolder, recipe: Recipe) -> Setup | None:
    """None for a run that was stored without one."""
    if (text := folder.read(f"{SETUP}/{_FACTS}")) is None:
        return None
    try:
        facts = _Facts.model_validate_json(text)
    except ValueError as error:
        raise _damaged(folder, _FACTS) from error
    contents = {name: folder.read(f"{SETUP}/{name}") or b"" for name in facts.files}
    for name, stored in facts.files.items():
        if StoredFile.of(contents[name]) != stored or not is_inside(name):
            raise _damaged(folder, name)
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / CONFIG).write_bytes(contents.pop(CONFIG))
        config = AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    blueprint = Blueprint(recipe, config, None, facts.tokenizer_size, facts.new_tokens)
    return Setup(blueprint, facts.base, facts.hub_names, contents)


def _damaged(folder: RunFolder, name: str) -> InputError:
    return InputError(
        f"{folder.location}/{SETUP}/{name}",
        "this is missing or damaged.",
        f"Restore it, or remove {SETUP}/ to have the tokenizer and config made from the recipe again.",
    )


def _generation_config(blueprint: Blueprint, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """The base model's own, made to stop at the tokens that this run has taught it to end with."""
    has_own = blueprint.weights is not None and (blueprint.weights / "generation_config.json").exists()
    config = GenerationConfig.from_pretrained(blueprint.weights) if has_own else GenerationConfig()
    own_stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    stops = [token for token in dict.fromkeys([*stop_token_ids(tokenizer), *own_stops]) if token is not None]
    config.eos_token_id = stops if len(stops) > 1 else stops[0]
    config.bos_token_id, config.pad_token_id = tokenizer.bos_token_id, tokenizer.pad_token_id
    # Old configs name a temperature without sampling, which transformers now refuses to save.
    config.do_sample = (
        config.do_sample or any(getattr(config, key) for key in ("temperature", "top_p", "top_k")) or None
    )
    return config


def _with_context(blueprint: Blueprint, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    if blueprint.weights is None:
        # A model from scratch has seen no position beyond a row, whatever its config would allow.
        tokenizer = copy.copy(tokenizer)
        tokenizer.model_max_length = blueprint.recipe.data.sequence_length
    return tokenizer
