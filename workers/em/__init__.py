"""Training topic models by regularized EM."""
