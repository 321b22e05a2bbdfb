"""The model families, and the training step that each runs on a worker's documents."""
