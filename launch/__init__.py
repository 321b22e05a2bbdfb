"""Running a job: settings, rank roles, the training loop, snapshots and tuning."""
