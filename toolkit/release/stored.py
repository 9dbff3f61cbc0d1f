"""A run as its folder describes it, without the recipe's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from toolkit.console import say
from toolkit.data.prepare import prepare_data
from toolkit.data.tokenizer import load_tokenizer
from toolkit.errors import InputError, RunError
from toolkit.models.blueprint import check_model, draw_blueprint
from toolkit.release.setup import SETUP, Setup, read_setup
from toolkit.runs.access import reaching
from toolkit.runs.checkpoints import Checkpoint, DamagedCheckpoint
from toolkit.runs.continuation import stored_recipe
from toolkit.runs.folder import RunFolder
from toolkit.runs.patience import patiently
from toolkit.runs.pretrained import download_folder, locate
from toolkit.runs.status import require_record


class StoredRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        with reaching(folder):
            self.record = require_record(folder)
        self.recipe = stored_recipe(folder)

    @cached_property
    def setup(self) -> Setup:
        with reaching(self.folder):
            setup = read_setup(self.folder, self.recipe)
        return setup or self._setup_from_recipe()

    @contextmanager
    def checkpoint(self, step: int) -> Iterator[Checkpoint]:
        checkpoint = Checkpoint(self.folder, self.record.run_id, step)
        try:
            yield checkpoint
        except DamagedCheckpoint as error:
            raise RunError(
                f"{self.folder.location}/{checkpoint.name}",
                f"no model can be made from this checkpoint: {error}.",
                "If the run is training, it may just have removed it. Choose a step that `toolkit status` lists.",
            ) from error

    def holds(self, name: str, mark: str, step: int) -> bool:
        """Whether the run's folder `name` is a complete result of `step`."""
        if self.record.state != "finished" or self.record.model_step != step:
            return False
        with reaching(self.folder):
            return mark in self.folder.entries(name)

    def fetch(self, name: str, scratch: Path) -> Path:
        """A folder of the run on this machine, for reading only."""
        if not self.folder.is_remote:
            return Path(self.folder.path(name))
        patiently(lambda: download_folder(self.folder, name, scratch), self.folder.location, f"Reading {name}/")
        return scratch

    def _setup_from_recipe(self) -> Setup:
        say(f"{self.folder.location} has no {SETUP}/, so its tokenizer and config are made from its recipe.")
        config, tokenizer = check_model(self.recipe), self._tokenizer()
        return Setup.of(draw_blueprint(self.recipe, config, tokenizer), tokenizer)

    def _tokenizer(self) -> PreTrainedTokenizerBase:
        if self.record.state == "finished":
            return AutoTokenizer.from_pretrained(locate(self.folder.location, self.folder.place))
        tokenizer = load_tokenizer(self.recipe)
        is_learnt = self.recipe.tokenizer.train is not None
        if is_learnt and prepare_data(self.recipe, tokenizer).fingerprint != self.record.fingerprints.data:
            raise InputError(
                "data.train",
                "the data is not what the run was trained on, so its tokenizer cannot be learnt again.",
                "Put the data back as it was.",
            )
        return tokenizer
