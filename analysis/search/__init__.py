"""Building and querying a search index."""
