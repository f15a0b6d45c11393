"""Pictures on their way into shards: finding their files, and giving them their tokens."""
