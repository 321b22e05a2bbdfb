"""A model-independent parameter server: sharded tables with pull, push and clock operations."""
