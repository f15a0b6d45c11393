"""What a sample is: its tokens, its mask and its further fields."""
