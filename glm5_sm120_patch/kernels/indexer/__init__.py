"""The indexer's logits, for prefill and for decode."""
