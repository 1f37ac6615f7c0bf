"""A module, datasets and a loss that are passed as Python objects."""
