"""Neural network modules and batch types that the model families share."""
