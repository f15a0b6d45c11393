"""The whole pipeline in small: text from this machine, shards, and a tiny model that trains on them."""
