"""What torch-xla offers only privately, and the mending of its checkpoint planners."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch_xla
from torch import nn
from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan, WriteItem
from torch_xla.distributed.spmd import Mesh
from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner
from torch_xla.utils.checkpoint import checkpoint


def calm() -> None:
    """Keep torch-xla from printing what concerns nobody."""
    # Importing it gives the root logger a handler, through which every library's log lines would reach the user.
    for handler in [each for each in logging.root.handlers if type(each) is logging.StreamHandler]:
        logging.root.removeHandler(handler)
    logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", message="Using a non-tuple sequence", module=r"torch_xla\.")


def local_chips() -> list[int]:
    """This host's devices, by their numbers in a mesh."""
    return [int(name.rpartition(":")[2]) for name in torch_xla._XLAC._xla_get_runtime_devices()]


def from_local_shards(shards: list[torch.Tensor], mesh: Mesh, spec: tuple[Any, ...], shape: torch.Size) -> torch.Tensor:
    """One tensor from what each host has for its `local_chips`.

    The public way, `ShardingSpec(minibatch=True)`, gives each chip rows of its own, which rules out a tensor axis.
    """
    shards = [shard.contiguous() for shard in shards]
    return torch_xla._XLAC._global_tensor_from_cpu_shards(shards, mesh.get_op_sharding(spec), shape)


def local_size(tensor: torch.Tensor) -> int:
    """How many of a tensor's values one chip holds, as the runtime has laid it out."""
    if not torch_xla._XLAC._get_xla_sharding_spec(tensor):
        return tensor.numel()
    (_, box), *_ = torch_xla._XLAC._get_local_shard_replica_and_indices([tensor])[0]
    return tensor.numel() if box is Ellipsis else torch.Size(side.stop - side.start for side in box).numel()


def checkpoint_activations(model: Any) -> None:
    """With torch's own checkpointing, the compiler sees that both passes are the same and keeps the first."""
    model.activation_checkpointing_enable()
    for module in model.modules():
        if hasattr(module, "_gradient_checkpointing_func"):
            module._gradient_checkpointing_func = partial(_behind_barrier, module)


def _behind_barrier(block: nn.Module, forward: Callable[..., Any], *arguments: Any) -> Any:
    # The barrier covers a module's weights only when it is given a method of that module.
    return checkpoint(MethodType(lambda _, *inputs: forward(*inputs), block), *arguments)


class SavePlanner(SPMDSavePlanner):
    """The original drops a shard altogether when two chips of one host hold it, and gives host 0 every shared one."""

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, is_coordinator)

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        return replace(plan, items=list({item.index: item for item in plan.items}.values()))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        balanced = DefaultSavePlanner()._dedup_save_plans(all_plans)
        return super().create_global_plan(balanced)

    def transform_object(self, write_item: WriteItem, object: torch.Tensor) -> torch.Tensor:
        return object.cpu()
