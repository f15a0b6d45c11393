"""WebDataset tar shards: parsing, indexing, reading and encoding them."""
