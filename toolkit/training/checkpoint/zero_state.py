"""ZeRO's state in the same format as every other strategy's, so that a run can move between them."""

from typing import Any

import torch
from transformers import Trainer

from toolkit.runs.checkpoints import DamagedCheckpoint
from toolkit.training.checkpoint.layout import OPTIMIZER, WEIGHTS
from toolkit.training.checkpoint.reader import CheckpointReader
from toolkit.training.checkpoint.state import TrainingState, learnt_buffers
from toolkit.training.world import World
from toolkit.upstream import zero

_MOMENTS = ("exp_avg", "exp_avg_sq")


class ZeroState(TrainingState):
    """ZeRO's partitions are slices of flat buffers. Each tensor is gathered in turn, and one rank keeps it."""

    def __init__(self, trainer: Trainer, world: World) -> None:
        self._trainer = trainer
        self._world = world

    def _slots(self) -> list[tuple[str, torch.nn.Parameter, str | None]]:
        """Each stored name, with its parameter and the optimizer's key for it (None for the weight itself)."""
        return [
            (f"{OPTIMIZER}{name}/{key}" if key else f"{WEIGHTS}{name}", parameter, key)
            for key in (None, *_MOMENTS)
            for name, parameter in self._trainer.model.named_parameters()
            if parameter.requires_grad
        ]

    def collect(self) -> dict[str, Any]:
        state: dict[str, Any] = learnt_buffers(self._trainer.model)
        zero.link_optimizer_state(self._trainer.deepspeed)
        held = [0] * self._world.size
        for stored, parameter, key in self._slots():
            whole = zero.gather_value(parameter, key)
            keeper = held.index(min(held))
            held[keeper] += whole.numel()
            if keeper == self._world.rank:
                state[stored] = whole.cpu()
            if key == _MOMENTS[0]:
                state[stored.replace(f"/{key}", "/step")] = torch.tensor(float(self._trainer.state.global_step))
        return state

    def restore(self, reader: CheckpointReader) -> None:
        zero.create_adam_state(self._trainer.deepspeed, reader.progress.step, _MOMENTS)
        for stored, parameter, key in self._slots():
            damage, whole = None, torch.empty(zero.full_shape(parameter))
            try:
                reader.load_into({stored: whole})
            except DamagedCheckpoint as error:
                damage = str(error)
            # Setting a weight is a collective, so no rank may give up alone.
            if damage := self._world.first(damage):
                raise DamagedCheckpoint(damage)
            zero.scatter_value(parameter, key, whole.to(self._world.device))
        reader.load_into(learnt_buffers(self._trainer.model))
