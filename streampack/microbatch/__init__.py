"""Cutting a batch into micro-batches."""
