"""Tools that know nothing of samples or shards."""
