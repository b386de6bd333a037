"""Patches for GLM-5.3-Flash."""
