"""The shards that a config names, opened behind one protocol."""
