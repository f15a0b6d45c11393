"""Packed batches, and the compact form in which they travel."""
