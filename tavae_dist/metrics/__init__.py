"""Evaluation metrics, as pure functions of token ids and NumPy arrays."""
