"""Moves experts between the card and host memory, without the host. None of it is public."""
