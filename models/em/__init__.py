"""Models trained by EM: settings, regularizers, update rule, serialization and inference."""
