"""The part of a loader that loads no torch: fetching, decoding and the saved state."""
