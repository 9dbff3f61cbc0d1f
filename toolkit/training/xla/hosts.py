"""Starting the runtime, and learning through it which host has which chips and where the hosts can meet."""

import os
import socket
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address

import torch
import torch_xla.backends
import torch_xla.runtime as xr
from torch_xla.distributed.spmd import Mesh

from toolkit.errors import InputError, RunError
from toolkit.runs.patience import describe
from toolkit.upstream import xla

_ROUNDING_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


@dataclass(frozen=True)
class Pod:
    rank: int
    owners: tuple[int, ...]
    """The rank of each chip's host."""
    main_address: tuple[str, int] | None = None

    @property
    def hosts(self) -> int:
        return len(set(self.owners))


def start_runtime(backend: str) -> Pod:
    """On a pod this returns once every host has called it."""
    for name in _ROUNDING_VARIABLES:
        if os.environ.get(name, "0").lower() not in ("", "0", "false"):
            raise InputError(f"${name}", "it would round the weights themselves.", "Unset it; training.bf16 decides.")
    xla.calm()
    if not xr.is_spmd():
        xr.use_spmd()
    try:
        xr.set_device_type(backend)
        xr.global_runtime_device_count()
    except (OSError, RuntimeError) as error:
        raise RunError(
            socket.gethostname(),
            f"XLA cannot start its {backend} devices: {describe(error)}",
            "Install the `tpu` extra, end any other process that holds the chips, and start every host of the slice.",
        ) from error
    # A TPU otherwise rounds fp32 factors to bf16, such as the positions in a rotary embedding.
    torch_xla.backends.set_mat_mul_precision("highest")
    return find_pod()


@cache
def find_pod() -> Pod:
    chips = xr.global_runtime_device_count()
    if xr.process_count() == 1:
        return Pod(0, (0,) * chips)
    # The worker's number, unlike the runtime's own for the process, is the same in every launch and known to gcloud.
    rank = xr.host_index()
    with socket.create_server(("", 0)) as unused:
        port = unused.getsockname()[1]
    card = torch.tensor([[rank, port, *IPv4Address(socket.gethostbyname(socket.gethostname())).packed]])
    mesh, shape = Mesh(range(chips), (chips,)), torch.Size([chips, card.shape[1]])
    cards = xla.from_local_shards([card.int()] * len(xla.local_chips()), mesh, (0, None), shape).cpu().tolist()
    _, port, *address = min(cards)
    return Pod(rank, tuple(each[0] for each in cards), (str(IPv4Address(bytes(address))), port))
