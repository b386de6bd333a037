"""The sparse MLA backend that vLLM selects."""
