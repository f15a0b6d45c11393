"""Partitioning tensors and TensorDicts. Only this part of the package loads torch."""
