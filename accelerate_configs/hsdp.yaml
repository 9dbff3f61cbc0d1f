# Written by: toolkit accelerate-config --strategy hsdp --processes 4 --nodes 1
# accelerate launch --config_file FILE -m toolkit train RECIPE
# The recipe decides precision, accumulation and clipping. num_processes counts those of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_offload_params: false
parallelism_config:
  parallelism_config_dp_replicate_size: 2
num_machines: 1
num_processes: 4
use_cpu: false
main_process_port: 0
