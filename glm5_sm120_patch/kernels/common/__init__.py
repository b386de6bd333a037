"""Argument checks, number formats and facts about the card, for every family of kernels."""
