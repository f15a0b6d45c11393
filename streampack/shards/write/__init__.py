"""Writing shards, and making a dataset appear whole."""
