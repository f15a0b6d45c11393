"""What `streampack find` does: one scan of the tokens, and then a replay of the plan for what it found."""
