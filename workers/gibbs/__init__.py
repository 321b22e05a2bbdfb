"""Training LDA by collapsed Gibbs sampling."""
