"""The interface through which the API and the evaluation code use a trained model."""
