"""The model families: one directory for each, listed in `registry`."""
