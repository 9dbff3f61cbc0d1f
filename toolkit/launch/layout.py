"""How many processes run on how many nodes, from the command line and the machine."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from toolkit.errors import InputError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.port and parts.netloc == text and "@" not in text:
                parts.hostname.encode("idna")
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise InputError(
            "--main-address", f"`{text}` is not HOST:PORT.", "Give node 0's address and a free port: 10.0.0.1:29500."
        )

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    def __str__(self) -> str:
        return f"{self.bracketed_host}:{self.port}"


@dataclass(frozen=True)
class Request:
    """The launch's flags as typed; None where one was left out."""

    processes: int | None = None
    nodes: int | None = None
    node_rank: int | None = None
    main_address: str | None = None
    launch_id: str = ""
    """No flag: a scheduler's name for the launch."""


@dataclass(frozen=True)
class Layout:
    processes: int
    """On each node."""
    nodes: int = 1
    node_rank: int = 0
    main_address: Address | None = None
    """Where the nodes meet, when there are several."""
    launch_id: str = ""
    """A node that comes with another one belongs to another job."""

    @property
    def size(self) -> int:
        return self.processes * self.nodes


def choose_layout(request: Request, gpus: int) -> Layout:
    """`gpus` is 0 where the run is to use the CPU."""
    processes, nodes = request.processes or max(gpus, 1), request.nodes or 1
    check_gpus(processes, gpus, "--processes")
    if request.nodes is None and (request.node_rank is not None or request.main_address is not None):
        raise InputError("--nodes", "The number of nodes is missing.", "Give it with --node-rank and --main-address.")
    if (request.node_rank or 0) >= nodes:
        raise InputError(
            "--node-rank", f"There is no node {request.node_rank} among {nodes}.", f"Count from 0 to {nodes - 1}."
        )
    address = None if request.main_address is None else Address.parse(request.main_address)
    if nodes == 1:
        return Layout(processes)
    if request.node_rank is None:
        raise InputError("--node-rank", "Each node needs its number.", f"Give each one of 0 to {nodes - 1}.")
    if address is None:
        raise InputError("--main-address", "The nodes need a place to meet.", "Give each of them node 0's HOST:PORT.")
    return Layout(processes, nodes, request.node_rank, address, request.launch_id)


def check_gpus(processes: int, gpus: int, place: str) -> None:
    if 0 < gpus < processes:
        raise InputError(
            place,
            f"{processes} processes need a GPU each, and this machine shows {gpus}.",
            f"Start at most {gpus} here, or rehearse on the CPU with training.use_cpu=true.",
        )


def threads_for_each(processes: int) -> int:
    """A process's share of the cores. Two threads on one core would only slow matrix products."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(allowed, psutil.cpu_count(logical=False) or allowed) // processes, 1)
