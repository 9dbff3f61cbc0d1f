# Written by: toolkit accelerate-config --strategy fsdp --processes 2 --nodes 1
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
num_machines: 1
num_processes: 2
use_cpu: false
main_process_port: 0
