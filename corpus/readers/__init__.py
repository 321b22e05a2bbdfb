"""Reading files and in-memory documents into batches."""
