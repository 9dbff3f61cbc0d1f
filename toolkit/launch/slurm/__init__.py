"""SLURM: job scripts from site profiles, what a job does once it runs, and the scheduler's commands."""
