# Written by: toolkit accelerate-config --strategy fsdp --processes 4 --nodes 2
# accelerate launch --config_file FILE --machine_rank I --main_process_ip HOST --main_process_port PORT -m toolkit train RECIPE
# The recipe decides precision, accumulation and clipping. num_processes counts those of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_offload_params: false
num_machines: 2
num_processes: 8
use_cpu: false
machine_rank: 0
rdzv_backend: static
same_network: true
