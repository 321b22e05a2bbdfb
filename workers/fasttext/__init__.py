"""Training fastText's models by stochastic gradient descent."""
