"""Scores of topics, labels, search and word vectors."""
