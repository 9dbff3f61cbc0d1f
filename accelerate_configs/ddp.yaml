# Written by: toolkit accelerate-config --strategy ddp --processes 2 --nodes 1
# accelerate launch --config_file FILE -m toolkit train RECIPE
# The recipe decides precision, accumulation and clipping. num_processes counts those of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
use_cpu: false
main_process_port: 0
