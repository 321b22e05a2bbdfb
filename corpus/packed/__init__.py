"""Building and reading the packed corpus."""
