"""What a config's paths mean, which samples are selected, and the cache of raw sources."""
