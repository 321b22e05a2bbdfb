"""The `topicmill` command line."""
