"""Choosing from lengths alone which samples share a micro-batch."""
