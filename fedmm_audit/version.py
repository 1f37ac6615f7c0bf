"""The release number, for packaging, the command line and `run.json`."""

__version__ = "0.4.0"
