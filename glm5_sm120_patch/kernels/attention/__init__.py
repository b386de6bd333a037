"""Sparse MLA attention over the keys that the indexer selected."""
