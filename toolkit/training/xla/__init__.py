"""Training on TPUs, through torch-xla's SPMD mode: each host runs one process, and the compiler divides the work.

`choice`, `rules`, `grid` and `layout` need no torch-xla. The rest is imported only once XLA is in use.
"""
