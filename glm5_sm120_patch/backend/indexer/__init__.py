"""The indexer's work inside a worker."""
