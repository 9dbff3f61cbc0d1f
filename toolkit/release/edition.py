"""One model of a run, in one form: adapter or whole, and the base that it names."""

import json
from dataclasses import dataclass
from pathlib import Path

from toolkit.console import say
from toolkit.data.sources import fingerprint_files
from toolkit.errors import InputError
from toolkit.recipe.release import WeightType
from toolkit.release.choice import Choice, choose_step
from toolkit.release.files import Files, local_files
from toolkit.release.merge import merge_adapter
from toolkit.release.origins import Base, find_base, require_same_shape
from toolkit.release.result import ADAPTER
from toolkit.release.stored import StoredRun
from toolkit.release.weights import name_base, write_checkpoint
from toolkit.runs.access import reaching
from toolkit.runs.pretrained import ADAPTER_CONFIG, CONFIG, locate, weight_files
from toolkit.runs.record import MODEL


@dataclass(frozen=True)
class Edition:
    run: StoredRun
    step: int
    is_merged: bool
    dtype: WeightType
    base: Base | None

    @classmethod
    def choose(cls, run: StoredRun, choice: Choice) -> "Edition":
        step, is_lora = choose_step(run.folder, run.record, choice), run.recipe.lora is not None
        if choice.merge and not is_lora:
            cause = f"{run.folder.location} has no adapter to merge: its result is a whole model."
            raise InputError("--merge", cause, "Leave it out.")
        if choice.dtype != "float32" and is_lora and not choice.merge:
            raise InputError("--dtype", "an adapter is always stored in float32.", "Leave it out, or add --merge.")
        base = run.setup.base
        if choice.base_model is not None:
            if base is None:
                raise InputError("--base-model", "a model from scratch has no base model.", "Leave it out.")
            revision = base.revision if base.name == choice.base_model else None
            base = find_base(choice.base_model, "--base-model", revision)
            if is_lora:
                require_same_shape(base, run.setup.blueprint.config.to_dict(), "--base-model")
        return cls(run, step, choice.merge, choice.dtype, base)

    @property
    def is_adapter(self) -> bool:
        return self.run.recipe.lora is not None and not self.is_merged

    def __str__(self) -> str:
        kind = "adapter" if self.is_adapter else "merged model" if self.is_merged else "model"
        return f"{kind} of step {self.step:,}"

    def is_the_result(self) -> bool:
        """Whether this is the whole model that the run's `model/` holds."""
        if self.is_adapter or not self.run.holds(MODEL, CONFIG, self.step):
            return False
        with reaching(self.run.folder):
            return json.loads(self.run.folder.read(f"{MODEL}/{CONFIG}") or b"{}").get("dtype") == self.dtype

    def assemble(self, scratch: Path) -> Files:
        """What the run has at hand is used where it lies, and the rest is made in `scratch`."""
        if self.is_the_result():
            return local_files(self.run.fetch(MODEL, scratch / MODEL))
        if self.is_merged:
            return local_files(self.merge(self.adapter(scratch), scratch))
        if self.is_adapter and self.base:
            files = local_files(self.adapter(scratch))
            name_base(files[ADAPTER_CONFIG], self.base, scratch / ADAPTER_CONFIG)
            return files | {ADAPTER_CONFIG: scratch / ADAPTER_CONFIG}
        with self.run.checkpoint(self.step) as checkpoint:
            write_checkpoint(checkpoint, self.run.setup, scratch / MODEL, self.dtype)
        return local_files(scratch / MODEL)

    def adapter(self, scratch: Path) -> Path:
        for name in (MODEL, ADAPTER):
            if self.run.holds(name, ADAPTER_CONFIG, self.step):
                return self.run.fetch(name, scratch / ADAPTER)
        with self.run.checkpoint(self.step) as checkpoint:
            write_checkpoint(checkpoint, self.run.setup, scratch / ADAPTER)
        return scratch / ADAPTER

    def merge(self, adapter: Path, scratch: Path) -> Path:
        base, setup = self._base_weights(), self.run.setup
        say(f"Merging the adapter of step {self.step:,} into its base model.")
        (target := scratch / MODEL).mkdir()
        in_bf16 = self.run.record.attempts[-1].precision == "bf16"
        merge_adapter(adapter, base, setup.blueprint, target, self.dtype, trained_in_bf16=in_bf16)
        setup.write_companions(target)
        return target

    def _base_weights(self) -> Path:
        assert self.base is not None, "A recipe with an adapter names a model."
        place, remedy = "the base model", "Give --base-model with the folder or Hub id of the one that was trained on."
        if Path(self.base.name).is_absolute() and not Path(self.base.name).exists():
            raise InputError(place, f"{self.base.name} is not on this machine.", remedy)
        folder = locate(self.base.name, place, self.base.revision, weights=True)
        if (
            fingerprint_files([folder / CONFIG, *weight_files(folder)], place)
            != self.run.record.fingerprints.base_model
        ):
            cause = f"the weights or the config of {self.base.name} are not those that the adapter was trained on."
            raise InputError(place, cause, remedy)
        return folder
