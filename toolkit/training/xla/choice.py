"""Whether a launch trains through XLA, told without importing it and without asking a metadata server."""

import os
from contextlib import suppress
from pathlib import Path

from toolkit.errors import InputError
from toolkit.recipe.training import TrainingConfig

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# Google's virtual disks and network cards have the same vendor.
_TPU_CHIPS = {"0x0027": "v2 or v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "7x"}


def xla_backend(training: TrainingConfig) -> str | None:
    """`TPU`, or `CPU` for a rehearsal on XLA's CPU devices, or None for torch's own devices."""
    backend = os.environ.get("PJRT_DEVICE") or ("TPU" if _find_tpu() else None)
    if backend not in ("TPU", "CPU", None):
        raise InputError("$PJRT_DEVICE", f"`{backend}` is neither TPU nor CPU.", "Unset it; GPUs need no XLA.")
    return None if backend == "TPU" and training.use_cpu else backend


def chip_name() -> str:
    """torch-xla's own `xla_device_kind` fails under SPMD."""
    if os.environ.get("PJRT_DEVICE") == "CPU":
        return "XLA CPU"
    return _find_tpu() or "TPU"


def _find_tpu() -> str | None:
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == _GOOGLE and kind in _TPU_CHIPS:
                return f"TPU {_TPU_CHIPS[kind]}"
    return None
