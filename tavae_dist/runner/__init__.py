"""The execution of a run: its definition from a config, its ranks, training and evaluation."""
