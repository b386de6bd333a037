"""Loading a GGUF file into vLLM's layers, and running them."""
