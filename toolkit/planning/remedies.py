"""The smallest change that makes a run fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from toolkit.errors import InputError, Problem
from toolkit.planning.display import in_bytes
from toolkit.planning.findings import Memory
from toolkit.planning.inventory import Inventory
from toolkit.planning.memory import estimate_memory
from toolkit.planning.micro_batch import choose_micro_batch
from toolkit.planning.setting import Setting
from toolkit.planning.suitability import unsuited
from toolkit.planning.target import Target
from toolkit.recipe.model import LoraConfig
from toolkit.recipe.schema import Recipe

_MOST_DEVICES = 4096
_SHORTEST_ROW = 128


@dataclass(frozen=True)
class _Change:
    key: str
    value: Any
    alters_result: bool = False

    def __str__(self) -> str:
        return f"{self.key}={'true' if self.value is True else self.value}"

    def applied_to(self, recipe: Recipe) -> Recipe:
        name, key = self.key.split(".")
        section = getattr(recipe, name) or LoraConfig()
        return recipe.model_copy(update={name: section.model_copy(update={key: self.value})})


def fits(memory: Memory, target: Target) -> bool | None:
    if target.host_memory and memory.host * target.per_node > target.host_memory:
        return False
    return memory.peak <= target.device.memory if target.device else None


def explain_misfit(setting: Setting, memory: Memory) -> Problem:
    target = setting.target
    if target.device and memory.peak > target.device.memory:
        needed, there = in_bytes(memory.peak), in_bytes(target.device.memory)
        cause = f"the run needs an estimated {needed} on each device, and {target.device.name} has {there}."
    else:
        needed, there = in_bytes(memory.host * target.per_node), in_bytes(target.host_memory or 0)
        cause = f"the run needs an estimated {needed} of host memory on each node, and there are {there}."
    return Problem("memory", cause, "\n  ".join(_Search(setting).advice()))


class _Search:
    """Changes are added, the cheapest first, until the run fits. Those that it then fits without are taken out."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._known_faults = {problem.place for problem in unsuited(setting.recipe, setting.target)} | {"output_dir"}
        blueprint = setting.inventory.blueprint
        self._adapted: Callable[[], Inventory] = cache(
            lambda: Inventory(replace(blueprint, recipe=_Change("lora.r", 8).applied_to(blueprint.recipe)))
        )

    def advice(self) -> Iterator[str]:
        target = self._setting.target
        here = self._smallest(target, list(self._changes(target)))
        if here:
            yield f"The smallest change that fits: {self._describe(target, here)}"
        is_painless = here and not any(change.alters_result or change.key == "parallel.offload" for change in here)
        more = None if is_painless or target.kind == "cpu" else self._more_devices()
        if more:
            yield f"{'Or take' if here else 'Take'} {more}"
        if not (here or more):
            yield "No change of settings makes it fit. Take a smaller model, or devices with more memory."

    def _more_devices(self) -> str | None:
        target = self._setting.target
        while target.devices * 2 <= _MOST_DEVICES:
            target = replace(target, devices=target.devices * 2, nodes=target.nodes * (2 if target.per_node > 2 else 1))
            painless = [each for each in self._changes(target) if not each.alters_result and "offload" not in each.key]
            if (changes := self._smallest(target, painless)) is not None:
                return f"{target.devices} devices{' with ' * bool(changes)}{self._describe(target, changes)}"
        return None

    def _changes(self, target: Target) -> Iterator[_Change]:
        setting = self._setting
        recipe, model = setting.recipe, setting.inventory.base
        rows = min(recipe.training.per_device_train_batch_size or 1, setting.rows)
        while (rows := rows // 2) >= 1:
            yield _Change("training.per_device_train_batch_size", rows)
        can_offload = target.kind == "gpu" and not recipe.parallel.offload
        if recipe.parallel.strategy in ("ddp", "hsdp", "zero2") and (target.devices > 1 or can_offload):
            yield _Change("parallel.strategy", "fsdp")
        if model.supports_gradient_checkpointing and not recipe.training.activation_checkpointing:
            yield _Change("training.activation_checkpointing", True)
        if can_offload:
            yield _Change("parallel.offload", True)
        if recipe.model.name and not recipe.lora:
            yield _Change("lora.r", 8, alters_result=True)
        if recipe.model.name and not recipe.model.quantization:
            yield _Change("model.quantization", "nf4", alters_result=True)
        length = recipe.data.sequence_length
        while (length := length // 2) >= _SHORTEST_ROW:
            yield _Change("data.sequence_length", length, alters_result=True)

    def _smallest(self, target: Target, candidates: Sequence[_Change]) -> list[_Change] | None:
        # Offloading may take more host memory than there is, so the search is repeated without it.
        without_offload = [change for change in candidates if change.key != "parallel.offload"]
        for allowed in (candidates, without_offload)[: 1 + (len(without_offload) < len(candidates))]:
            chosen: list[_Change] = []
            for change in allowed:
                if self._fits(target, chosen):
                    break
                more = [*(other for other in chosen if other.key != change.key), change]
                chosen = more if self._changed(target, more) else chosen
            if self._fits(target, chosen):
                for change in reversed(chosen):
                    fewer = [other for other in chosen if other is not change]
                    chosen = fewer if self._fits(target, fewer) else chosen
                return chosen
        return None

    def _changed(self, target: Target, changes: Sequence[_Change]) -> Setting | None:
        """None where the changes do not go together, or with the rest of the recipe."""
        setting, recipe = self._setting, self._setting.recipe
        for change in changes:
            recipe = change.applied_to(recipe)
        is_refused = any(problem.place not in self._known_faults for problem in unsuited(recipe, target))
        if is_refused or (recipe.parallel.offload and recipe.parallel.strategy == "ddp"):
            return None
        try:
            inventory = self._adapted() if recipe.lora and not setting.recipe.lora else setting.inventory
        except InputError:
            return None
        return replace(setting, recipe=recipe, inventory=inventory, target=target)

    def _fits(self, target: Target, changes: Sequence[_Change]) -> bool:
        setting = self._changed(target, changes)
        return setting is not None and fits(_least_memory(setting), target) is not False

    def _describe(self, target: Target, changes: Sequence[_Change]) -> str:
        setting = self._changed(target, changes)
        assert setting is not None
        memory = estimate_memory(setting, choose_micro_batch(setting))
        notes = [f"{in_bytes(memory.peak)} per device"]
        if setting.recipe.parallel.offload:
            notes.append(f"{in_bytes(memory.host * target.per_node)} of host memory per node")
        if any(change.alters_result for change in changes):
            notes.append("this changes what is learnt")
        return f"{' '.join(map(str, changes))} ({'; '.join(notes)})."


def _least_memory(setting: Setting) -> Memory:
    """A micro-batch that is left open can go down to one row."""
    is_given = setting.recipe.training.per_device_train_batch_size
    return estimate_memory(setting, choose_micro_batch(setting) if is_given else 1)
