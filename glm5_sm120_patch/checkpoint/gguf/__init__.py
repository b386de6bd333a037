"""GLM-5 from a GGUF file: its header, its layout, and loading it into vLLM."""
