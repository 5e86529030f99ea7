"""The trainer, with its strategies, CUDA graphs, checkpoints and logs. It imports no model."""
