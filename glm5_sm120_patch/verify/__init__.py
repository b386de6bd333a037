"""Torch references and sample inputs. They ship because `check` and `bench` need them."""
