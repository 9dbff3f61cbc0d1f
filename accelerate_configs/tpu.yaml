# For a TPU VM, or for every host of a pod: accelerate launch --config_file FILE -m toolkit train RECIPE
# One process drives all of a host's chips, and the hosts find each other. `distributed_type: XLA` would start one for each chip.
# The recipe decides precision, accumulation, clipping and `parallel`.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
use_cpu: false
