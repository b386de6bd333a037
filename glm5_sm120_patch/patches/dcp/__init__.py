"""Patches for decode context parallelism."""
