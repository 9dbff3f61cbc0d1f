# Written by: toolkit accelerate-config --strategy zero3 --processes 2 --nodes 1
# accelerate launch --config_file FILE -m toolkit train RECIPE
# The recipe decides precision, accumulation and clipping. num_processes counts those of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: none
  offload_param_device: none
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 2
use_cpu: false
main_process_port: 0
