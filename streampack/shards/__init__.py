"""WebDataset shards with their indexes and manifest, on any storage."""
