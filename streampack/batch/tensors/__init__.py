"""Cutting TensorDicts into micro-batches, and joining the results."""
