"""References and sample inputs for the GGUF kernels. They need the gguf library."""
