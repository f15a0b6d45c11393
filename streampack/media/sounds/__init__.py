"""Sounds: reading and storing their samples, and what each family of models makes of them."""
