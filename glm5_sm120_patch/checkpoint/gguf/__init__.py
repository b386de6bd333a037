"""What a GGUF file of GLM-5 holds: its header, metadata and tensor layout."""
