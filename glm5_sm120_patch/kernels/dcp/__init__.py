"""The global top-k under decode context parallelism."""
