"""Plan 2: each source is packed on its own, and the packs are blended."""
