"""A record's pictures."""
