"""FSDP2, HSDP and tensor parallelism, as one mesh of replicas, shards and slices of layers."""

from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import Trainer

from toolkit.models.tensor_parallel import split_block
from toolkit.training.strategies.strategy import Arrangement, Strategy
from toolkit.upstream.fsdp import avoid_averaging_over_one_rank
from toolkit.upstream.trainer import keep_accelerate_from_wrapping


class Sharded(Strategy):
    """Applied here rather than by Accelerate, whose FSDP wants the whole model first and becomes DDP on a CPU."""

    @cached_property
    def _mesh(self) -> DeviceMesh:
        replicas, world = self.placement.replicas, self.world
        shape = (replicas, world.data_size // replicas, world.tensor_size)
        mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("replica", "shard", "tensor"))
        for group in mesh.get_all_groups():
            group.set_timeout(self.timeout)
        return mesh

    def shard(self, part: nn.Module, *, is_root: bool) -> None:
        if self.world.tensor_size > 1 and not is_root:
            split_block(part, self.blueprint.config, self._mesh["tensor"])
        offload = CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda")
        # A cast would destroy packed 4-bit weights. Autocast still computes in bf16.
        casts = self.bf16 and not self.blueprint.recipe.model.quantization
        fully_shard(
            part,
            mesh=self._mesh["replica", "shard"] if self.placement.replicas > 1 else self._mesh["shard"],
            # The root too, or after an evaluation its parameters would be the gathered copies.
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(
                param_dtype=torch.bfloat16 if casts else None, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
            offload_policy=offload if self.placement.parallel.offload else OffloadPolicy(),
        )
        if self.placement.replicas > 1 and self._mesh["shard"].size() == 1:
            avoid_averaging_over_one_rank(part)
        if is_root:
            keep_accelerate_from_wrapping(part)

    def arguments(self, micro_batch: int, passes: int) -> dict[str, Any]:
        return {}

    def observe(self, trainer: Trainer) -> Arrangement:
        parameters = list(trainer.model_wrapped.parameters())
        if not all(isinstance(parameter, DTensor) for parameter in parameters):
            return Arrangement("single")
        meshes = {parameter.device_mesh for parameter in parameters}
        sizes = {name: size for mesh in meshes for name, size in zip(mesh.mesh_dim_names, mesh.shape, strict=True)}
        if sizes.get("replica", 1) > 1:
            strategy = "hsdp" if sizes["shard"] > 1 else "ddp"
        else:
            # With a single copy in a single shard, the strategies are all the same thing.
            strategy = "fsdp" if sizes["shard"] > 1 else self.placement.strategy
        is_on_host = all(parameter.to_local().device.type == "cpu" for parameter in parameters)
        return Arrangement(strategy, sizes.get("tensor", 1), self.placement.parallel.offload and is_on_host)
