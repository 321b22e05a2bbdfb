"""LDA trained by Gibbs sampling: settings, priors, serialization and inference."""
