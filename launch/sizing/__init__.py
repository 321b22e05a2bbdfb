"""Sizing a Slurm job on the login node: its allocation, memory, disk space and time."""
