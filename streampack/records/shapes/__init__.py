"""The shapes that a record may have."""
