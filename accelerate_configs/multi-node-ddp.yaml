# Written by: toolkit accelerate-config --strategy ddp --processes 4 --nodes 2
# accelerate launch --config_file FILE --machine_rank I --main_process_ip HOST --main_process_port PORT -m toolkit train RECIPE
# The recipe decides precision, accumulation and clipping. num_processes counts those of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
use_cpu: false
machine_rank: 0
rdzv_backend: static
same_network: true
