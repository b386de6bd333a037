"""Errors, settings and facts about the host. Every process may load these, so none needs torch."""
