"""What a stored sample is: its tokens, its fields and its group."""
