"""fastText's models: settings, update rule, serialization and inference."""
