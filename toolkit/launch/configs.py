"""Accelerate configs. They omit precision, accumulation and clipping, which the recipe alone decides."""

import io
from typing import Any

from ruamel.yaml import YAML

from toolkit.launch.layout import Address, Layout
from toolkit.recipe.parallel import ParallelConfig


def accelerate_config(parallel: ParallelConfig, layout: Layout, rendezvous: Address | None = None) -> str:
    """The config as YAML. Without `rendezvous`, several nodes are given theirs on Accelerate's command line."""
    settings = {
        "compute_environment": "LOCAL_MACHINE",
        **_strategy(parallel, layout),
        "num_machines": layout.nodes,
        "num_processes": layout.size,
        # With `true` Accelerate would start one process. Workers find out by themselves that there is no GPU.
        "use_cpu": False,
    }
    if layout.nodes > 1:
        settings |= {"machine_rank": layout.node_rank, "rdzv_backend": "static", "same_network": True}
    if rendezvous is not None:
        settings |= {"main_process_ip": rendezvous.bracketed_host, "main_process_port": rendezvous.port}
    elif layout.nodes == 1 and settings["distributed_type"] != "NO":
        settings["main_process_port"] = 0  # Any free one.
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.version = (1, 1)  # As Accelerate reads it: a bare NO would be false.
    yaml.dump(settings, text)
    return text.getvalue().partition("---\n")[2]


def annotated_config(parallel: ParallelConfig, layout: Layout) -> str:
    """The config under a comment that says how it was made and how it is used."""
    flags = f"--strategy {parallel.strategy} --processes {layout.processes} --nodes {layout.nodes}"
    where = " --machine_rank I --main_process_ip HOST --main_process_port PORT" if layout.nodes > 1 else ""
    return (
        f"# Written by: toolkit accelerate-config {flags}\n"
        f"# accelerate launch --config_file FILE{where} -m toolkit train RECIPE\n"
        "# The recipe decides precision, accumulation and clipping. num_processes counts those of all nodes.\n"
        f"{accelerate_config(parallel, layout)}"
    )


def _strategy(parallel: ParallelConfig, layout: Layout) -> dict[str, Any]:
    settings: dict[str, Any]
    if parallel.strategy == "ddp":
        settings = {"distributed_type": "MULTI_GPU" if layout.size > 1 else "NO"}
    elif parallel.strategy in ("fsdp", "hsdp"):
        settings = {"distributed_type": "FSDP", "fsdp_config": _fsdp(parallel)}
    else:
        settings = {"distributed_type": "DEEPSPEED", "deepspeed_config": _deepspeed(parallel)}
    # The number of shards is left to follow from the number of processes, so that any --num_processes works.
    mesh = {}
    if parallel.strategy == "hsdp":
        mesh["parallelism_config_dp_replicate_size"] = parallel.replicas or max(layout.nodes, 2)
    if parallel.tensor > 1:
        mesh["parallelism_config_tp_size"] = parallel.tensor
    return settings | ({"parallelism_config": mesh} if mesh else {})


def _fsdp(parallel: ParallelConfig) -> dict[str, Any]:
    return {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": True,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        "fsdp_offload_params": parallel.offload,
    }


def _deepspeed(parallel: ParallelConfig) -> dict[str, Any]:
    stage, device = int(parallel.strategy.removeprefix("zero")), "cpu" if parallel.offload else "none"
    return {
        "zero_stage": stage,
        "offload_optimizer_device": device,
        "offload_param_device": device if stage == 3 else "none",
        # The default, pdsh, would log in to the other nodes and start them a second time.
        "deepspeed_multinode_launcher": "standard",
    }
