"""Parsing tar files and the arrays in them, in compiled loops."""
