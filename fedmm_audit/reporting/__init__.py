"""A run directory: its tables, figures and report."""
