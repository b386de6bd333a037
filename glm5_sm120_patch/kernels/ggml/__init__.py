"""Products with GGUF weights, which stay quantised on the GPU."""
