"""`tavae bench`: the timing of a training step, and its comparison with a reference script."""
