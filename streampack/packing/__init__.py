"""Bin packing: lengths in, bins out."""
