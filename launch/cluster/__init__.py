"""Launchers, rank roles, resource planning and Slurm scripts."""
