# Written by: toolkit accelerate-config --strategy ddp --processes 1 --nodes 1
# accelerate launch --config_file FILE -m toolkit train RECIPE
# The recipe decides precision, accumulation and clipping. num_processes counts those of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
use_cpu: false
