"""This machine as a target."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from toolkit.errors import InputError
from toolkit.planning.target import Target
from toolkit.recipe.devices import DeviceType, match_device
from toolkit.recipe.training import TrainingConfig
from toolkit.training.hardware import choose_device, device_name, has_native_bf16
from toolkit.training.placement import Placement
from toolkit.training.world import World
from toolkit.training.xla.choice import xla_backend

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_SAME_MEMORY = 0.05
_TIMED_SIZE = 768


def this_machine(training: TrainingConfig, devices: int | None = None, nodes: int = 1) -> Target:
    """By default with the devices that `train` would use here."""
    backend = xla_backend(training)
    if backend == "TPU":
        cause = "a TPU's size can only be learnt by starting all of its hosts."
        raise InputError("--gpu-type", cause, "Name its type and its chips, such as --gpu-type v5e --gpus 64.")
    device = choose_device(use_cpu=training.use_cpu or bool(backend))
    here = int(os.environ.get("CPU_NUM_DEVICES") or 1) if backend else 1
    devices = devices or nodes * (torch.cuda.device_count() if device.type == "cuda" else here)
    return Target(_type_of(device, devices // nodes), devices, nodes, None, host_memory(), rehearses_xla=bool(backend))


def on_cpus(target: Target) -> Target:
    """A rehearsal: one process for each device, on nodes like this machine."""
    return replace(target, device=_type_of(torch.device("cpu"), target.per_node), host_memory=host_memory())


def launched(placement: Placement, world: World) -> Target:
    """The hardware that a launch runs on. A collective, which gives every rank the device with the least memory."""
    per_node = max(placement.devices // placement.nodes, 1)
    on_tpu = match_device(device_name(world.device)) if world.device.type == "xla" else None
    own = on_tpu or _type_of(torch.device("cpu") if placement.chips else world.device, per_node)
    smallest = min(world.gather(own), key=lambda device: device.memory)
    return Target(smallest, placement.devices, placement.nodes, rehearses_xla=bool(placement.chips) and not on_tpu)


def _type_of(device: torch.device, processes_on_node: int) -> DeviceType:
    """With its total memory, which a CPU's processes share, and never what is free. Unknown speeds are 0."""
    bf16_flops = 0 if has_native_bf16(device) else None
    if device.type == "cpu":
        return DeviceType("CPU", "cpu", host_memory() // processes_on_node, bf16_flops, 0, has_fp8=True)
    name, memory = device_name(device), torch.cuda.get_device_properties(device).total_memory
    if known := match_device(name, memory):
        # With the table's figure, `train` chooses the micro-batch that `check` showed on the login node.
        return known if abs(known.memory - memory) < _SAME_MEMORY * memory else replace(known, memory=memory)
    return DeviceType(name, "gpu", memory, bf16_flops, 0, torch.cuda.get_device_capability(device) >= (8, 9))


def host_memory() -> int:
    """The machine's, or less where a container or a scheduler has set a limit."""
    limits = [psutil.virtual_memory().total]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controllers in ("", "memory") else ():
            with suppress(OSError, ValueError):
                limits.append(int((root / group / name).read_text()))
    return min(limits)


def time_cpu(*, bf16: bool) -> float:
    """The FLOP/s of this CPU's matrix products, since no table holds them."""
    matrix = torch.ones(_TIMED_SIZE, _TIMED_SIZE, dtype=torch.bfloat16 if bf16 else torch.float32)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * _TIMED_SIZE**3 / min(seconds)
