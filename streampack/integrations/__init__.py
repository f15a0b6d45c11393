"""Adapters for other libraries' datasets, trainers and attention kernels."""
