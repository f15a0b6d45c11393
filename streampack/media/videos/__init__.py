"""Videos: choosing and storing their frames, and what each family of models makes of them."""
