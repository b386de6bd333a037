"""Patches for cards on which Triton has no fp8 type."""
