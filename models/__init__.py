"""The models: their settings, priors, file formats and inference."""
