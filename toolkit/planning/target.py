"""The hardware that a run is planned for, which is seldom the machine that plans. No torch."""

import math
from dataclasses import dataclass

from toolkit.errors import InputError
from toolkit.recipe.devices import DeviceType
from toolkit.recipe.parallel import ParallelConfig
from toolkit.training.placement import Placement

_GPUS_PER_NODE, _CHIPS_PER_HOST = 8, 4
# Up to this size a slice of v5e or v6e is a single host.
_MOST_CHIPS_ON_ONE_HOST = {"v5e": 8, "v6e": 8}


@dataclass(frozen=True)
class Target:
    device: DeviceType | None
    """None for a GPU whose type nobody has named."""
    devices: int = 1
    """In all."""
    nodes: int = 1
    time_limit: float | None = None
    """Seconds for one attempt."""
    host_memory: int | None = None
    """Bytes on each node."""
    rehearses_xla: bool = False
    """The devices are XLA's CPU devices."""

    @property
    def kind(self) -> str:
        return self.device.kind if self.device else "gpu"

    @property
    def is_xla(self) -> bool:
        return self.kind == "tpu" or self.rehearses_xla

    @property
    def per_node(self) -> int:
        return math.ceil(self.devices / self.nodes)

    def placement(self, parallel: ParallelConfig) -> Placement:
        if self.is_xla:
            return Placement(parallel, size=self.nodes, nodes=self.nodes, chips=self.devices)
        return Placement(parallel, size=self.devices, nodes=self.nodes)

    def __str__(self) -> str:
        return f"{self.devices} x {self.device.name if self.device else 'GPU'}"


def check_counts(devices: int | None, nodes: int | None) -> None:
    for flag, count in {"--gpus": devices, "--nodes": nodes}.items():
        if count is not None and count < 1:
            raise InputError(flag, f"{count} is too few.", "Give at least 1.")
    if devices and nodes and devices % nodes:
        cause = f"{devices} devices cannot be spread evenly over {nodes} nodes."
        raise InputError("--nodes", cause, "Let --gpus count the devices of all nodes together.")


def target_of(device: DeviceType, devices: int | None, nodes: int | None = None) -> Target:
    """By default one device on each node, and nodes of the usual size."""
    devices = devices or nodes or 1
    if devices <= _MOST_CHIPS_ON_ONE_HOST.get(device.name, 0):
        return Target(device, devices, nodes or 1)
    return Target(
        device, devices, nodes or math.ceil(devices / (_GPUS_PER_NODE if device.kind == "gpu" else _CHIPS_PER_HOST))
    )
