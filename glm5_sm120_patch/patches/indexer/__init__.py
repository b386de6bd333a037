"""Patches that put the indexer on our kernels."""
