"""What torch knows of the device that this rank drives."""

import resource
import sys

import torch

from toolkit.recipe.devices import match_device
from toolkit.training.hardware import device_name


def gpu_uuid(device: torch.device) -> str | None:
    """None for a device that NVML does not know, such as an AMD GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return str(torch.cuda.get_device_properties(device).uuid)


def peak_flops(device: torch.device, count: int, *, bf16: bool) -> float | None:
    known = match_device(device_name(device))
    return count * known.peak_flops(bf16=bf16) if known else None


def peak_memory(device: torch.device) -> int:
    """Bytes since the process began: a GPU's tensors, or else the process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
