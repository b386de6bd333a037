"""Patches that serve a GGUF file."""
