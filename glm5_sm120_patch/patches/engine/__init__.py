"""Patches that plan an engine, select our backend and guard its start-up."""
